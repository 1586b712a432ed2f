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
ExecStart=/usr/local/bin/nstance-agent
Restart=always
RestartSec=2

[Install]
WantedBy=multi-user.target
EOF
systemctl enable --now nstance-agent

# 2. containerd and the kubelet. An image that already holds these packages boots sooner.
kubernetes='https://pkgs.k8s.io/core:/stable:/v{{ .Vars.KUBERNETES_VERSION }}/deb/'
download --create-dirs --output /etc/apt/keyrings/kubernetes.asc "${kubernetes}Release.key"
chmod 755 /etc/apt/keyrings
echo "deb [signed-by=/etc/apt/keyrings/kubernetes.asc] $kubernetes /" >/etc/apt/sources.list.d/kubernetes.list
apt_get update
apt_get install containerd cri-tools kubelet kubeadm
apt-mark hold containerd kubelet kubeadm # upgrade a database Node by replacing it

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

# 4. The join. The plugin knows the Node by its name, which is the instance id.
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
