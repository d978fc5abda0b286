# Lets `warpvane reclaim` cordon the nodes that have opted in. Apply it only with reclaim.cordon = true.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-cordon}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-cordon}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-cordon}
subjects: [{kind: ServiceAccount, name: warpvane-reclaim, namespace: warpvane}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: warpvane-cordon}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes]}
  matchConditions:
    - {name: reclaim, expression: "request.userInfo.username == 'system:serviceaccount:warpvane:warpvane-reclaim'"}
  validations:
    - message: the node has not opted in with the label warpvane/reclaim=enabled
      expression: "oldObject.metadata.?labels[?'warpvane/reclaim'].orValue('') == 'enabled'"
    - message: a node may only be cordoned, and annotated with the reason
      expression: >-
        object.spec.?unschedulable.orValue(false)
        && object.spec.all(key, key == 'unschedulable' || object.spec[key] == oldObject.spec[key])
        && oldObject.spec.all(key, key in object.spec)
        && object.metadata.all(key, key in ['managedFields', 'annotations'] || object.metadata[key] == oldObject.metadata[key])
        && oldObject.metadata.all(key, key in object.metadata)
        && object.metadata.annotations.all(key, key == 'warpvane/cordoned-for'
          || object.metadata.annotations[key] == oldObject.metadata.annotations[key])
        && oldObject.metadata.?annotations.orValue({}).all(key, key in object.metadata.annotations)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: warpvane-cordon}
spec: {policyName: warpvane-cordon, validationActions: [Deny]}
