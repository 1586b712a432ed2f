# Generated from manifests/monitoring/rules.yaml by 'make copies'.
# For the Prometheus operator. docs/monitoring.md says how to use these without it.
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: cnpg-nstance
  labels:
    app.kubernetes.io/name: cnpg-nstance
spec:
  groups:
    - name: cnpg-nstance
      interval: 15s
      rules:
        - alert: CnpgNstanceDown
          expr: absent(cnpg_nstance_leader) or max(cnpg_nstance_serves_hooks) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica of the plugin answers, so no Cluster that uses it fails over.
            description: Look at the plugin's pods, and run `cnpg-nstance doctor`.
        - alert: CnpgNstanceNoLeader
          expr: max(cnpg_nstance_leader) == 0 unless on () min(max without (cause) (cnpg_nstance_blocked)) > 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: No replica manages VMs, so lost ones are not replaced and drain notices go unheard.
            description: Run `cnpg-nstance doctor`. The plugin's log says why it cannot claim its Lease.
        - alert: CnpgNstanceCannotWork
          expr: max by (cause) (cnpg_nstance_blocked) > 0 and on () min(max without (cause) (cnpg_nstance_blocked)) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: No VM is managed, because of a problem with {{ $labels.cause }}. The plugin still answers CloudNativePG.
            description: Run `cnpg-nstance doctor` for the cause. The plugin starts to work once that is corrected.
        - alert: CnpgNstanceReplicaCannotWork
          expr: max by (cause) (cnpg_nstance_blocked) > 0 and on () min(max without (cause) (cnpg_nstance_blocked)) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A replica of the plugin could not take over, because of a problem with {{ $labels.cause }}.
            description: Run `cnpg-nstance doctor`, and look for "no VM is managed" in that replica's log.
        - alert: CnpgNstanceConfigRefused
          expr: max(cnpg_nstance_config_refused) > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: The plugin has refused its changed config, and keeps the last good one only until it restarts.
            description: Run `cnpg-nstance doctor` for the mistake, and correct it.
        - alert: CnpgNstanceCannotWrite
          # Without the cause, so that a change of it does not start the time again.
          expr: max by (namespace, cluster) (cnpg_nstance_cluster_unwritable) > 0
          for: 45s
          labels: {severity: critical}
          annotations:
            summary: Cluster {{ $labels.namespace }}/{{ $labels.cluster }} cannot write. It has no Ready primary, or too few Ready replicas for its synchronous quorum.
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for what it waits for.
        - alert: CnpgNstanceWatchStale
          expr: max by (resource) (cnpg_nstance_watch_age_seconds) > 120
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: A replica has stopped hearing of {{ $labels.resource }}, so it acts late or not at all.
            description: Look for "cannot watch" in the plugin's log, and run `cnpg-nstance doctor`.
        - alert: CnpgNstanceSlowHooks
          expr: histogram_quantile(0.99, sum by (le) (rate(cnpg_nstance_hook_seconds_bucket[5m]))) > 0.1
          for: 10m
          labels: {severity: warning}
          annotations:
            summary: Hooks are slow, which delays every Cluster that uses the plugin.
            description: Check that the plugin's pods get the CPU that they ask for, and have no CPU limit.
        - alert: CnpgNstanceShardDown
          expr: max by (shard) (cnpg_nstance_shard_up) == 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: Shard {{ $labels.shard }} does not answer, so no VM starts or goes in its zone.
            description: Run `cnpg-nstance doctor` for the cause.
        - alert: CnpgNstanceShardErrors
          expr: sum by (shard, rpc) (increase(cnpg_nstance_shard_errors_total[15m])) > 5
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: "{{ $labels.rpc }} keeps failing on shard {{ $labels.shard }}."
            description: The Clusters' Events quote the shard's error.
        - alert: CnpgNstanceDataAtRisk
          expr: max by (namespace, cluster, reason) (cnpg_nstance_machine_info{reason=~"CommitsAtRisk|DataLost|OnlyCopy"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: The only copy of {{ $labels.namespace }}/{{ $labels.cluster }} is on a VM that is lost or has to go ({{ $labels.reason }}).
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for the remedy.
        - alert: CnpgNstanceInstanceCannotStart
          # A Failed VM's instance has gone back to where it ran.
          expr: max by (namespace, cluster, reason) (cnpg_nstance_machine_info{reason=~"NeverReady|Unschedulable",phase!="Failed"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: An instance of {{ $labels.namespace }}/{{ $labels.cluster }} is down, and will not start by itself ({{ $labels.reason }}).
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for the remedy.
        - alert: CnpgNstanceShardDoubted
          expr: max by (namespace, cluster) (cnpg_nstance_machine_info{reason="ShardDoubted"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: A shard does not find VMs of {{ $labels.namespace }}/{{ $labels.cluster }} that may still run, so they are neither replaced nor released.
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for the VMs, and look for them in the cloud.
        - alert: CnpgNstanceRolloutStopped
          expr: >-
            max by (namespace, cluster) (cnpg_nstance_machine_info{reason="RolloutStopped"} or cnpg_nstance_machine_info{phase="Failed",reason="NeverReady"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: A move to new VMs has failed, so no more instances of {{ $labels.namespace }}/{{ $labels.cluster }} move to the same settings.
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for the remedy.
        - alert: CnpgNstanceNeedsAPerson
          expr: >-
            max by (namespace, cluster, reason) (cnpg_nstance_machine_info{reason=~"BadParameters|CannotEvacuate|DoesNotFit|ForeignRecord|Ignored|LimitReached|LocalVolume|MissingPermission|NeedsApproval|NeedsPromotion|NoPod|NoShard|NodeCordoned|NotReconciled|PodRefused|StorageOnVM|SurgeReset|TooManyInstances|UnreadableNotes"}) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: Cluster {{ $labels.namespace }}/{{ $labels.cluster }} waits for something that only a person can do ({{ $labels.reason }}).
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for the remedy.
        - alert: CnpgNstanceKeepsTrying
          expr: max by (namespace, cluster, reason) (cnpg_nstance_machine_info{reason=~"CreateFailed|GaveUp|NeverJoined|NodeNotReady|ReplicaBehind|TooManyVMs"}) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: Cluster {{ $labels.namespace }}/{{ $labels.cluster }} has waited for 15 minutes, and the plugin keeps trying ({{ $labels.reason }}).
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for the cause.
        - alert: CnpgNstanceWALUnknown
          expr: max by (namespace, cluster) (cnpg_nstance_machine_info{reason="WALUnknown"}) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: An instance of {{ $labels.namespace }}/{{ $labels.cluster }} does not tell the plugin where its WAL is, which holds a move.
            description: Run `cnpg-nstance doctor`. The plugin's pods must reach port 8000 of the instances.
        - alert: CnpgNstanceInstancesUnreachable
          # Instances are asked only now and then, so this looks back a day.
          expr: >-
            sum(increase(cnpg_nstance_instance_queries_total{result="unreachable"}[1d])) > 5 unless sum(increase(cnpg_nstance_instance_queries_total{result="answered"}[1d])) > 0
          for: 1m
          labels: {severity: critical}
          annotations:
            summary: For a day no instance has answered when the plugin asked where its WAL is, so moves are held, a stopped primary stays fenced and no failover is hastened.
            description: Run `cnpg-nstance doctor`. The plugin's pods must reach port 8000 of the instances.
        - alert: CnpgNstanceKubeletsUnreachable
          # A dead VM counts only until its Node is not Ready.
          expr: sum(cnpg_nstance_probes) - sum(cnpg_nstance_probes_held) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The plugin has no connection to the kubelet of {{ $value }} of the primaries' VMs, so a failover from those is not hastened.
            description: Let the plugin's pods reach the kubelet's port, usually 10250, at each Node's InternalIP. Check security groups and egress policies.
        - alert: CnpgNstanceStatusPortsBlocked
          expr: sum(cnpg_nstance_status_ports_blocked) > 0
          for: 15m
          labels: {severity: warning}
          annotations:
            summary: The plugin cannot reach port 8000 of {{ $value }} of the primaries, so their planned moves would wait, and no failover be hastened.
            description: Run `cnpg-nstance doctor`. A NetworkPolicy on the instances has to admit the plugin's pods to that port.
        - alert: CnpgNstanceUnclaimedVM
          expr: max by (node, vm) (cnpg_nstance_unclaimed_node) > 0
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: VM {{ $labels.vm }} has joined as Node {{ $labels.node }}, but no PostgresMachine accounts for it, so it may never be deleted.
            description: Run `cnpg-nstance doctor`, and delete that VM in the cloud if it says so.
        - alert: CnpgNstanceMachineStuck
          expr: max by (namespace, cluster, phase) (cnpg_nstance_machine_info{phase=~"Provisioning|Joining|NotReady|Draining|Releasing|Lost"}) > 0
          for: 30m
          labels: {severity: warning}
          annotations:
            summary: For half an hour a VM of {{ $labels.namespace }}/{{ $labels.cluster }} has been {{ $labels.phase }}.
            description: Run `cnpg-nstance status {{ $labels.cluster }} -n {{ $labels.namespace }}` for what it waits for.
        - alert: CnpgNstanceVMLost
          expr: sum(increase(cnpg_nstance_moves_total{cause="lost"}[15m])) > 0
          labels: {severity: info}
          annotations:
            summary: A database VM was lost without notice.
            description: It is replaced in its zone. The Event VMLost names it.
        - alert: CnpgNstanceHookCertificateExpiring
          expr: min by (certificate) (cnpg_nstance_certificate_expiry_timestamp_seconds{certificate=~"hook-server|hook-client"}) - time() < 7 * 86400
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: The {{ $labels.certificate }} certificate ends within a week, and failovers with it.
            description: Issue it again, or find out why cert-manager does not.
        - alert: CnpgNstanceShardCertificateExpiring
          # The shortest lasts 24 hours, and is renewed after 12.
          expr: min(cnpg_nstance_certificate_expiry_timestamp_seconds{certificate="shard"}) - time() < 8 * 3600
          for: 10m
          labels: {severity: critical}
          annotations:
            summary: The shard certificate is not being renewed. Once it has ended, the plugin needs a new nonce.
            description: Only the shard that is cluster leader renews it. Look for "cannot renew" in the plugin's log.
