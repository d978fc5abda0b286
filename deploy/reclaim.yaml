# The account of `warpvane reclaim`, and its rights. Apply rbac.yaml first, for the namespace.
# See docs/reclaim.md. The policies need Kubernetes 1.30 or later, and name the account, so change the two together.
apiVersion: v1
kind: ServiceAccount
metadata: {name: warpvane-reclaim, namespace: warpvane}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-reclaim}
rules:
  # These three are enough for a plan.
  - {apiGroups: [""], resources: [pods, nodes, namespaces], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  # To warn, and to evict in the namespaces that have opted in.
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  # To hold the freed room for the pod that waits.
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-reclaim}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-reclaim}
subjects: [{kind: ServiceAccount, name: warpvane-reclaim, namespace: warpvane}]
---
# A role can name neither a label nor a field, so this narrows it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: warpvane-reclaim}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE, UPDATE], resources: [pods/eviction, pods/status]}
  matchConditions:
    - {name: reclaim, expression: "request.userInfo.username == 'system:serviceaccount:warpvane:warpvane-reclaim'"}
  validations:
    - message: the namespace has not opted in with the label warpvane/reclaim=enabled
      expression: >-
        request.subResource != 'eviction' || (has(namespaceObject.metadata.labels)
        && 'warpvane/reclaim' in namespaceObject.metadata.labels
        && namespaceObject.metadata.labels['warpvane/reclaim'] == 'enabled')
    - message: only the nominated node of a pod that waits may be changed
      expression: >-
        request.subResource != 'status' || (!has(oldObject.spec.nodeName)
        && object.metadata.all(key, key == 'managedFields' || object.metadata[key] == oldObject.metadata[key])
        && oldObject.metadata.all(key, key in object.metadata)
        && object.status.all(key, key == 'nominatedNodeName' || object.status[key] == oldObject.status[key])
        && oldObject.status.all(key, key == 'nominatedNodeName' || key in object.status))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: warpvane-reclaim}
spec: {policyName: warpvane-reclaim, validationActions: [Deny]}
