# A VM's first process, in new namespaces. stack/vm.py sets the variables and writes /etc/node.
set -eu
cd "$FOLDER"

# Wait until the link is plugged in.
echo started
read -r _
exec >>"$LOGS/boot.log" 2>&1

# Its own root, so that nothing in it can write to the host's.
mount -t overlay -o "lowerdir=$NODE_ROOT,upperdir=disk,workdir=work" overlay root
mount --bind var root/var
mount --mkdir --bind "$LOGS" root/var/log
mount --mkdir --bind "$VOLUMES" root/volumes
mount --mkdir --bind -o ro "$KUBERNETES/.." root/opt/kubernetes
mount --rbind /dev root/dev
mount -t proc proc root/proc
mount -t sysfs -o ro sysfs root/sys
mount -t tmpfs tmpfs root/run

# The images are shared, and only containerd's two databases are the VM's own.
cd "$IMAGE_STORE"
for shared in io.containerd.content.v1.content/blobs io.containerd.snapshotter.v1.overlayfs/snapshots/*; do
  mount --mkdir --bind -o ro "$shared" "$FOLDER/root/var/lib/containerd/$shared"
done
cp --parents ./*/*.db "$FOLDER/var/lib/containerd"
cd "$FOLDER/root"

# Mounted again in this cgroup namespace, each hierarchy has the VM's group as its root.
if [ -z "$HIERARCHIES" ]; then
  mount -t cgroup2 cgroup2 sys/fs/cgroup
  mkdir sys/fs/cgroup/init
  for pid in $(cat sys/fs/cgroup/cgroup.procs); do echo "$pid" >sys/fs/cgroup/init/cgroup.procs || true; done
else
  mount -t tmpfs tmpfs sys/fs/cgroup
  for controllers in $HIERARCHIES; do
    mount --mkdir -t cgroup -o "$controllers" cgroup "sys/fs/cgroup/$controllers"
  done
fi

# These settings belong to the host, and a kubelet changes six of them unless it finds them as it likes.
for section in vm kernel fs; do mount --bind -o ro "proc/sys/$section" "proc/sys/$section"; done
mask() {
  echo "$2" >"run/${1##*/}"
  mount --bind "run/${1##*/}" "proc/sys/$1"
}
mask vm/overcommit_memory 1
mask vm/panic_on_oom 0
mask kernel/panic 10
mask kernel/panic_on_oops 1
mask kernel/keys/root_maxkeys 1000000
mask kernel/keys/root_maxbytes 25000000

echo "$NAME" >/proc/sys/kernel/hostname
mkdir host
pivot_root . host
cd /
export PATH=/opt/kubernetes/bin:/usr/sbin:/usr/bin
hash -r
umount --lazy /host
mount --make-rshared /

ip link set lo up
ip link set eth0 up
ip address add "$ADDRESS/32" dev eth0
ip route add default via "$GATEWAY" dev eth0 onlink
echo 1 >/proc/sys/net/ipv4/ip_forward
for program in iptables iptables-save iptables-restore; do ln -s xtables-legacy-multi "/usr/sbin/$program"; done

containerd --config /etc/node/containerd.toml >/var/log/containerd.log 2>&1 &
# With a size for the connection table, kube-proxy would set the host's.
kube-proxy --kubeconfig /etc/node/admin.kubeconfig --proxy-mode iptables --conntrack-max-per-core 0 \
  --oom-score-adj 0 >/var/log/kube-proxy.log 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.1; done
# As the first process, this shell also reaps what the containers' shims leave.
kubelet --config /etc/node/kubelet.yaml --kubeconfig /etc/node/node.kubeconfig --node-ip "$ADDRESS" \
  --node-labels "$LABELS" ${TAINT:+--register-with-taints "$TAINT"} >/var/log/kubelet.log 2>&1 || true
# In an orderly stop, the containers outlive their kubelet.
[ ! -e /run/stopping ] || wait
exit
