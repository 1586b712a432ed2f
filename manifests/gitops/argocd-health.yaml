# Makes Argo CD wait for a Cluster's VMs. It is a patch for the ConfigMap argocd-cm. It replaces Argo CD's own
# check for every CloudNativePG Cluster, so it also judges those that do not use the plugin.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations.health.postgresql.cnpg.io_Cluster: |
    local function set(members)
      local result = {}
      for _, member in ipairs(members) do result[member] = true end
      return result
    end

    -- The plugin's reasons for a wait that only a person can end, and for one that a person asked for.
    local needsAPerson = set({
      "BadParameters", "CannotEvacuate", "DataLost", "DoesNotFit", "GaveUp", "Ignored", "LimitReached",
      "LocalVolume", "MissingPermission", "NeedsApproval", "NeedsPromotion", "NeverReady", "NoPod",
      "NoShard", "NodeCordoned", "NotReconciled", "PluginMisconfigured", "PodRefused", "RolloutStopped",
      "StorageOnVM", "SurgeReset", "TooManyInstances", "UnreadableNotes", "Unschedulable",
    })
    local deliberate = set({"OutsideWindow", "Paused"})

    -- CloudNativePG's phases that mean trouble. A switchover is not one, since every resize has one.
    local troubled = set({
      "Cluster cannot execute instance online upgrade due to missing architecture binary",
      "Cluster cannot proceed to reconciliation due to an error while interacting with plugins",
      "Cluster cannot proceed to reconciliation due to an unknown plugin being required",
      "Cluster has incomplete or invalid image catalog",
      "Cluster is unrecoverable and needs manual intervention",
      "Failing over",
      "Invalid cluster definition",
      "Unable to create required cluster objects",
      "Waiting for user action",
    })

    local function find(items, key, value)
      for _, item in ipairs(items or {}) do
        if item[key] == value then return item end
      end
      return nil
    end

    local function health(verdict, message)
      return {status = verdict, message = message}
    end

    local status = obj.status or {}
    local phase = status.phase or "CloudNativePG has not seen the Cluster yet"
    local isHealthy = phase == "Cluster in healthy state"
    local hibernation = find(status.conditions, "type", "cnpg.io/hibernation") or {}

    -- What the plugin waits for, if anything. A condition about an earlier spec says nothing of this one.
    local wait = nil
    local stanza = find(obj.spec.plugins, "name", "cnpg.nstance.dev")
    if stanza ~= nil and stanza.enabled ~= false then
      local settled = find(status.conditions, "type", "cnpg.nstance.dev/Settled")
      if settled == nil or settled.observedGeneration ~= obj.metadata.generation then
        wait = {reason = "", text = "cnpg-nstance has not seen this version of the Cluster yet"}
      elseif settled.status ~= "True" then
        wait = {reason = settled.reason, text = settled.reason .. ": " .. (settled.message or "")}
      end
    end

    if (obj.metadata.annotations or {})["cnpg.io/reconciliationLoop"] == "disabled" then
      return health("Suspended", "CloudNativePG is told not to reconcile the Cluster")
    elseif wait ~= nil and needsAPerson[wait.reason] then
      return health("Degraded", wait.text)
    elseif hibernation.status == "True" then
      return health("Suspended", "The Cluster hibernates")
    elseif troubled[phase] then
      return health("Degraded", status.phaseReason and phase .. ": " .. status.phaseReason or phase)
    elseif wait ~= nil and not deliberate[wait.reason] then
      return health("Progressing", wait.text)
    elseif not isHealthy then
      return health("Progressing", phase)
    elseif wait ~= nil then
      return health("Suspended", wait.text)
    end
    return health("Healthy", phase)
