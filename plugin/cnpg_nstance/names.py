"""Names that we store in Kubernetes. Released ones never change: running Clusters carry them."""

PLUGIN = "cnpg.nstance.dev"

# The type of the condition that we keep on each Cluster.
SETTLED_CONDITION = f"{PLUGIN}/Settled"
# On a PostgresHistory: one of its entries has not ended.
UNFINISHED_LABEL = f"{PLUGIN}/unfinished"

TAINT = f"{PLUGIN}/dedicated"
GATE = f"{PLUGIN}/machine"
FINALIZER = f"{PLUGIN}/release"

# A kubelet cannot set labels under this prefix, so no Node can attract a database to itself.
NODE_CLUSTER_LABEL = "node-restriction.kubernetes.io/cnpg-cluster-uid"
NODE_INSTANCE_LABEL = "node-restriction.kubernetes.io/cnpg-instance"
# On a Node, for people and cost reports: whose it is.
NODE_NAMESPACE_LABEL = f"{PLUGIN}/namespace"
NODE_CLUSTER_NAME_LABEL = f"{PLUGIN}/cluster"
# On a Node: its PostgresMachine as JSON, enough to re-apply a lost record.
NODE_RECORD_ANNOTATION = f"{PLUGIN}/record"
# On a Node: the cordon is ours, so we may lift it.
NODE_CORDON_ANNOTATION = f"{PLUGIN}/cordoned"
# On a Node: it joined without our taint, so other pods may have slipped on.
NODE_UNSWEPT_ANNOTATION = f"{PLUGIN}/unswept"
# On a Node: a person has declared that no storage system keeps data on this VM.
NODE_NO_STORAGE_ANNOTATION = f"{PLUGIN}/no-storage"

# On a PostgresMachine: what the planner remembers of the VM, as JSON.
NOTES_ANNOTATION = f"{PLUGIN}/notes"

# On a Cluster: which of its fences are ours, so that we may lift them. It is written with the fence.
FENCE_ANNOTATION = f"{PLUGIN}/fenced"
# On a Cluster: that its extra instance is ours, as JSON. It is written before the Cluster is scaled.
SURGE_ANNOTATION = f"{PLUGIN}/surge"
# On a Pooler: since when we have paused it, so that we may resume it. It is written with the pause.
POOLER_ANNOTATION = f"{PLUGIN}/paused"
# On a Cluster: hold planned moves.
PAUSE_ANNOTATION = f"{PLUGIN}/pause"
# On a Cluster: the shards whose zones its instances are to leave. We remove it once they have.
EVACUATE_ANNOTATION = f"{PLUGIN}/evacuate"
# On a Cluster: of those shards, the ones that it leaves past a pause and a window. It is removed with them.
EVACUATE_NOW_ANNOTATION = f"{PLUGIN}/evacuate-now"
# On an instance pod: a person asked for, or approved, its move off a Node that is not ours.
REPLACE_ANNOTATION = f"{PLUGIN}/replace"
# As that annotation's value, also on a PostgresMachine with `replace`: past a pause and a window.
REPLACE_NOW = "now"
# On an instance pod: changed only to make CloudNativePG look at the Cluster again.
NUDGE_ANNOTATION = f"{PLUGIN}/nudge"
# On a pod whose instance has no PostgresMachine to say so: why it waits.
WAIT_ANNOTATION = f"{PLUGIN}/waiting"
# On an instance pod under `sizing: auto`: which of its requests are ours, and for what size of VM.
SIZED_ANNOTATION = f"{PLUGIN}/sized"

# Offered to the Nstance template, so that a kubelet can register with our taint.
TAINT_VARIABLE = "CNPG_NSTANCE_TAINT"
# Offered to it too, for cost tags.
NAMESPACE_VARIABLE = "CNPG_NSTANCE_NAMESPACE"
CLUSTER_VARIABLE = "CNPG_NSTANCE_CLUSTER"
ROLE_VARIABLE = "CNPG_NSTANCE_ROLE"
# Every Nstance group that the plugin makes for a database starts with this.
GROUP_PREFIX = "cnpg-"

# The object in which the plugin publishes the config's allow lists.
PARAMETER_RULES = "cnpg-nstance"
# The admission policies that refuse a bad stanza. Each has a binding of the same name.
PARAMETER_POLICIES = ("cnpg-nstance-parameters", "cnpg-nstance-allow-lists")

LEASE = "cnpg-nstance"
STOCK_OPERATOR_LEASE = "nstance-operator-leader-election"
