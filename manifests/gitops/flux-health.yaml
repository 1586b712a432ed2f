# Makes Flux wait for a Cluster's VMs. It is a patch for the Kustomization or HelmRelease that applies the
# Cluster. A Kustomization also needs `wait: true`, or the Cluster under `healthChecks`.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: databases
spec:
  healthCheckExprs:
    - apiVersion: postgresql.cnpg.io/v1
      kind: Cluster
      # Only a person can end these waits, so Flux need not sit out its timeout.
      failed: >-
        status.?conditions.orValue([]).exists(c,
          c.type == 'cnpg.nstance.dev/Settled' && c.?observedGeneration.orValue(0) == metadata.generation &&
          c.status == 'False' && c.reason in [
            'BadParameters', 'CannotEvacuate', 'DataLost', 'DoesNotFit', 'GaveUp', 'Ignored',
            'LimitReached', 'LocalVolume', 'MissingPermission', 'NeedsApproval', 'NeedsPromotion',
            'NeverReady', 'NoPod', 'NoShard', 'NodeCordoned', 'NotReconciled', 'PluginMisconfigured',
            'PodRefused', 'RolloutStopped', 'StorageOnVM', 'SurgeReset', 'TooManyInstances',
            'UnreadableNotes', 'Unschedulable'])
      # CloudNativePG is content, and so is the plugin if the Cluster uses it. A pause or a closed window
      # counts as done: it can last for days, and Flux would hold up all that depends on the Cluster.
      current: >-
        (status.?phase.orValue('') == 'Cluster in healthy state' ||
          status.?conditions.orValue([]).exists(c, c.type == 'cnpg.io/hibernation' && c.status == 'True')) &&
        (!spec.?plugins.orValue([]).exists(p, p.name == 'cnpg.nstance.dev' && p.?enabled.orValue(true)) ||
          status.?conditions.orValue([]).exists(c,
            c.type == 'cnpg.nstance.dev/Settled' && c.?observedGeneration.orValue(0) == metadata.generation &&
            (c.status == 'True' || c.reason in ['OutsideWindow', 'Paused'])))
