# Holds every new on-demand Pod back from the scheduler until its VM is ready, so that the annotation is
# all that it needs. On Kubernetes 1.34 the API server must run with
#   --feature-gates=MutatingAdmissionPolicy=true --runtime-config=admissionregistration.k8s.io/v1beta1=true
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicy
metadata:
  name: nstance-on-demand-gate
spec:
  # Every Pod passes through here, and none may be refused on our account.
  failurePolicy: Ignore
  reinvocationPolicy: IfNeeded
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [pods]
        operations: [CREATE]
  matchConditions:
    - name: asks-for-a-vm
      expression: >-
        object.metadata.?annotations[?'nstance.dev/on-demand-group'].orValue('') != '' ||
        object.metadata.?annotations[?'on-demand.nstance.dev/group'].orValue('') != ''
    - name: has-no-node
      expression: object.spec.?nodeName.orValue('') == ''
  mutations:
    - patchType: ApplyConfiguration
      applyConfiguration:
        expression: >-
          Object{spec: Object.spec{schedulingGates: [Object.spec.schedulingGates{name: 'nstance.dev/on-demand'}]}}
---
apiVersion: admissionregistration.k8s.io/v1beta1
kind: MutatingAdmissionPolicyBinding
metadata:
  name: nstance-on-demand-gate
spec:
  policyName: nstance-on-demand-gate
