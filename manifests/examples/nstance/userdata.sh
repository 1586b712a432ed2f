#!/bin/bash
# Turns a Debian 13 cloud image into a database Node, on AWS or Proxmox. See docs/templates.md.
# The shard renders this file as a Go template. Its settings are the template's vars, so it needs no edit.
set -euo pipefail
export DEBIAN_FRONTEND=noninteractive
apt_get() { apt-get --yes -o Acquire::Retries=5 -o DPkg::Lock::Timeout=120 "$@"; }
download() { curl --fail --silent --show-error --location --retry 8 --retry-all-errors "$@"; }

# 1. The agent comes first: the shard deletes a VM that has not registered within registration_timeout.
version='{{ .Vars.NSTANCE_VERSION }}'
archive="nstance-agent_${version}_linux_{{ .Instance.Arch }}.tar.gz"
download --output /tmp/agent.tar.gz "https://github.com/nstance-dev/nstance/releases/download/v$version/$archive"
tar --extract --file /tmp/agent.tar.gz --directory /usr/local/bin nstance-agent

home=/opt/nstance-agent # where the agent looks by default
useradd --system --home-dir $home --shell /usr/sbin/nologin nstance
install --directory --mode 700 $home/{identity,keys,recv}
echo '{{ .Nonce }}' >$home/identity/nonce.jwt
echo '{{ .Cluster.CACert }}' >$home/identity/ca.crt
chmod 600 $home/identity/*
chown --recursive nstance: $home

cat >/etc/systemd/system/nstance-agent.service <<'EOF'
[Unit]
Wants=network-online.target
After=network-online.target

[Service]
User=nstance
Environment=NSTANCE_INSTANCE_ID={{ .Instance.ID }}
Environment=NSTANCE_SERVER_REGISTRATION_ADDR={{ .Server.RegistrationAddr }}
Environment=NSTANCE_SERVER_AGENT_ADDR={{ .Server.AgentAddr }}
Environment=NSTANCE_REPORT_INTERVAL={{ .Vars.REPORT_INTERVAL }}
ExecStart=/usr/local/bin/nstance-agent
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
EOF
systemctl enable --now nstance-agent

# 2. containerd and the kubelet. An image that already holds them boots sooner.
apt_get update
apt_get install containerd containernetworking-plugins conntrack ethtool iptables
apt-mark hold containerd # upgrade a database Node by replacing it
mkdir --parents /opt/cni/bin
cp /usr/lib/cni/* /opt/cni/bin/

# The files of one exact release: Kubernetes's package repositories move on, and their keys expire.
kubernetes='{{ .Vars.KUBERNETES_VERSION }}'
if [[ ! $kubernetes =~ ^[0-9]+\.[0-9]+\.[0-9]+$ ]]; then
  echo "KUBERNETES_VERSION must be a whole version, such as 1.34.1, not '$kubernetes'." >&2
  exit 1
fi
for program in kubelet kubeadm kubectl; do
  url="https://dl.k8s.io/release/v$kubernetes/bin/linux/{{ .Instance.Arch }}/$program"
  download --output "/usr/local/bin/$program" "$url"
  echo "$(download "$url.sha256")  /usr/local/bin/$program" | sha256sum --check --quiet
  chmod 755 "/usr/local/bin/$program"
done
tools="v${kubernetes%.*}.0"
download --output /tmp/crictl.tar.gz \
  "https://github.com/kubernetes-sigs/cri-tools/releases/download/$tools/crictl-$tools-linux-{{ .Instance.Arch }}.tar.gz"
tar --extract --file /tmp/crictl.tar.gz --directory /usr/local/bin crictl

cat >/etc/systemd/system/kubelet.service <<'EOF'
[Unit]
Wants=network-online.target
After=network-online.target containerd.service
StartLimitIntervalSec=0

[Service]
EnvironmentFile=-/var/lib/kubelet/kubeadm-flags.env
EnvironmentFile=-/etc/default/kubelet
ExecStart=/usr/local/bin/kubelet --config=/var/lib/kubelet/config.yaml --kubeconfig=/etc/kubernetes/kubelet.conf \
  --bootstrap-kubeconfig=/etc/kubernetes/bootstrap-kubelet.conf $KUBELET_KUBEADM_ARGS $KUBELET_EXTRA_ARGS
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
EOF
systemctl enable kubelet

cat >/etc/containerd/config.toml <<'EOF'
version = 2
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
runtime_type = "io.containerd.runc.v2"
options = { SystemdCgroup = true }
EOF
systemctl restart containerd

echo br_netfilter >/etc/modules-load.d/kubernetes.conf
echo net.ipv4.ip_forward=1 >/etc/sysctl.d/90-kubernetes.conf
systemctl restart systemd-modules-load systemd-sysctl

# 3. PostgreSQL's image, before the join: once the Node is Ready, the plugin stops the instance that moves here.
image='{{ .Vars.POSTGRES_IMAGE }}'
if [[ $image ]]; then
  timeout 180 crictl --runtime-endpoint unix:///run/containerd/containerd.sock pull "$image" ||
    echo "Could not pull $image; the kubelet will." >&2
fi

# 4. A shard loses track of a VM whose create was cut off. Such a VM powers itself off.
cat >/usr/local/bin/end-if-unclaimed <<'SCRIPT'
#!/bin/bash
# Only an answer from Kubernetes counts, and one sign of a database or of the plugin keeps the VM for good.
set -euo pipefail
node=$1
cd "$STATE_DIRECTORY"
[[ ! -e claimed ]] || exit 99
stamp='{.metadata.annotations.cnpg\.nstance\.dev/record}'
found=$(kubectl get node "$node" --request-timeout=10s --output "jsonpath={.metadata.resourceVersion}:$stamp")
[[ ${found#*:} ]] || pods=$(kubectl get pods --all-namespaces --request-timeout=10s --output name \
  --field-selector "spec.nodeName=$node" --selector cnpg.io/cluster)
if [[ ${found#*:}${pods:-} ]]; then
  touch claimed
  sync claimed .
  exit 99
fi
printf x >>unclaimed
answers=$(<unclaimed)
((${#answers} >= 60)) || exit 0 # half an hour
# This fails if the Node has changed since it was read. Once it has succeeded, no database is sent here.
kubectl patch node "$node" --request-timeout=10s --type merge \
  --patch "{\"spec\": {\"unschedulable\": true}, \"metadata\": {\"resourceVersion\": \"${found%%:*}\"} }"
systemctl poweroff
SCRIPT
chmod 755 /usr/local/bin/end-if-unclaimed
cat >/etc/systemd/system/end-if-unclaimed.service <<'EOF'
[Service]
StateDirectory=end-if-unclaimed
Environment=KUBECONFIG=/etc/kubernetes/kubelet.conf HOME=/var/lib/end-if-unclaimed
ExecStart=/usr/local/bin/end-if-unclaimed {{ .Instance.ID }}
Restart=always
RestartSec=30
# By this status the script says that the VM is claimed.
SuccessExitStatus=99
RestartPreventExitStatus=99

[Install]
WantedBy=multi-user.target
EOF
# Without our taint this is no VM of the plugin's, and nobody will claim it.
if [[ '{{ .Vars.CNPG_NSTANCE_TAINT }}' ]]; then
  systemctl enable --now end-if-unclaimed
fi

# 5. The join. The plugin knows the Node by its name, which is the instance id.
labels='topology.kubernetes.io/region={{ .Provider.Region }},topology.kubernetes.io/zone={{ .Provider.Zone }}'
flags=('--register-with-taints={{ .Vars.CNPG_NSTANCE_TAINT }}')
# A kubelet mounts a volume only after its next status update, by default up to 10 s later.
flags+=(--node-status-update-frequency=2s)
case '{{ .Provider.Kind }}' in
  aws)
    labels+=',node.kubernetes.io/instance-type={{ .Instance.Type }}'
    flags+=("--provider-id=aws:///{{ .Provider.Zone }}/$(cloud-init query instance_id)")
    ;;
  proxmox)
    # No providerID: a guest is never told its VMID.
    apt_get install qemu-guest-agent
    systemctl start --no-block qemu-guest-agent
    ;;
esac
echo "KUBELET_EXTRA_ARGS=--node-labels=$labels ${flags[*]}" >/etc/default/kubelet

kubeadm join '{{ .Vars.JOIN_ADDRESS }}' \
  --node-name '{{ .Instance.ID }}' \
  --token '{{ .Vars.JOIN_TOKEN }}' \
  --discovery-token-ca-cert-hash '{{ .Vars.JOIN_CA_HASH }}'
