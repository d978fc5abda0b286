# The account of `warpvane repair`, and its rights. Apply rbac.yaml first, for the namespace.
# See docs/repair.md. The policy needs Kubernetes 1.30 or later, and names the account, so change the two together.
apiVersion: v1
kind: ServiceAccount
metadata: {name: warpvane-repair, namespace: warpvane}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-repair}
rules:
  # This is enough for a plan.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list]}
  # For the drain. No policy can confine an eviction to a node.
  - {apiGroups: [""], resources: [events, pods/eviction], verbs: [create]}
  # To cordon and uncordon the nodes that have opted in, and to write our own condition.
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-repair}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-repair}
subjects: [{kind: ServiceAccount, name: warpvane-repair, namespace: warpvane}]
---
# For repair.remedy_job and repair.diagnostic_job. Give it with a RoleBinding, in their namespace alone, since
# it can run any pod that the namespace admits:
#   kubectl -n repairs create rolebinding repair --clusterrole=warpvane-repair-jobs --serviceaccount=warpvane:warpvane-repair
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-repair-jobs}
rules:
  - {apiGroups: [batch], resources: [cronjobs], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get, create, delete]}
---
# A role can name neither a label nor a field, so this narrows it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: warpvane-repair}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [UPDATE], resources: [nodes, nodes/status]}
  matchConditions:
    - {name: repair, expression: "request.userInfo.username == 'system:serviceaccount:warpvane:warpvane-repair'"}
  variables:
    - {name: conditions, expression: "object.status.?conditions.orValue([])"}
    - name: ours
      expression: "variables.conditions.filter(each, each.?message.orValue('').startsWith('warpvane/repair '))"
    - {name: annotations, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - message: the node has not opted in with the label warpvane/repair=enabled
      # Our condition may still be taken off a node that has opted out.
      expression: >-
        oldObject.metadata.?labels[?'warpvane/repair'].orValue('') == 'enabled'
        || (object.spec == oldObject.spec && variables.annotations == variables.oldAnnotations && size(variables.ours) == 0)
    - message: a node may only be cordoned or uncordoned, and annotated with the reason
      expression: >-
        object.spec.all(key, key == 'unschedulable' || object.spec[key] == oldObject.spec[key])
        && oldObject.spec.all(key, key == 'unschedulable' || key in object.spec)
        && object.metadata.all(key, key in ['managedFields', 'annotations'] || object.metadata[key] == oldObject.metadata[key])
        && oldObject.metadata.all(key, key == 'annotations' || key in object.metadata)
        && variables.annotations.all(key, key == 'warpvane/cordoned-for' || variables.annotations[key] == variables.oldAnnotations[key])
        && variables.oldAnnotations.all(key, key == 'warpvane/cordoned-for' || key in variables.annotations)
    - message: a cordon that Warpvane didn't make may be neither claimed nor lifted
      expression: >-
        !oldObject.spec.?unschedulable.orValue(false) || 'warpvane/cordoned-for' in variables.oldAnnotations
        || (object.spec == oldObject.spec && variables.annotations == variables.oldAnnotations)
    - message: of a node's status, only Warpvane's own condition may be changed
      expression: >-
        object.status.all(key, key == 'conditions' || object.status[key] == oldObject.status[key])
        && oldObject.status.all(key, key in object.status)
        && variables.conditions.filter(each, !(each in variables.ours))
          == oldObject.status.?conditions.orValue([]).filter(each, !each.?message.orValue('').startsWith('warpvane/repair '))
        && variables.ours.all(own, variables.conditions.exists_one(each, each.type == own.type))
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: warpvane-repair}
spec: {policyName: warpvane-repair, validationActions: [Deny]}
