# The account with which `warpvane serve` acts on workloads, and its rights. Apply rbac.yaml first, for the namespace.
# Remove a rule to forbid its action; see docs/dashboard.md. The policies need Kubernetes 1.30 or later, and name the
# account, so change the two together.
apiVersion: v1
kind: ServiceAccount
metadata: {name: warpvane-actions, namespace: warpvane}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-actions}
rules:
  # Each `get` finds an object and checks its UID. An Event says who made a change.
  - {apiGroups: [""], resources: [pods], verbs: [get, delete]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [list, create]}
  # Jobs are cancelled and held. Services are only held.
  - {apiGroups: [batch, batch.volcano.sh], resources: [jobs], verbs: [get, patch, delete]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get, patch, delete]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, pytorchjobs, tfjobs], verbs: [get, patch, delete]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get, patch, delete]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [get, patch, delete]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get, patch]}
  - {apiGroups: [kubeflow.org], resources: [notebooks], verbs: [get, patch]}
  - {apiGroups: [ray.io], resources: [rayservices], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [apps], resources: [deployments/scale, replicasets/scale, statefulsets/scale], verbs: [patch]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets/scale], verbs: [patch]}
  # Queues.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [get, patch]}
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [get, patch]}
  - {apiGroups: [bus.volcano.sh], resources: [commands], verbs: [create]}
  - {apiGroups: [scheduling.k8s.io], resources: [priorityclasses], verbs: [get]}
  # Reclaim, which looks at the cluster as `warpvane reclaim` does.
  - {apiGroups: [""], resources: [pods, nodes, namespaces], verbs: [list]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [""], resources: [persistentvolumeclaims, persistentvolumes], verbs: [get]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-actions}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-actions}
subjects: [{kind: ServiceAccount, name: warpvane-actions, namespace: warpvane}]
---
# Whoever can make a pod in a namespace can read its Secrets, so this is bound nowhere. To allow re-runs in one:
#   kubectl -n vision create rolebinding warpvane-rerun --clusterrole warpvane-rerun --serviceaccount warpvane:warpvane-actions
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-rerun}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  - {apiGroups: [batch], resources: [jobs], verbs: [create]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, pytorchjobs, tfjobs], verbs: [create]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [create]}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: [create]}
---
# A role can name neither a label nor a field, so this narrows it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {name: warpvane-actions}
spec:
  matchConstraints:
    resourceRules:
      - apiGroups:
          ["", apps, batch, batch.volcano.sh, bus.volcano.sh, jobset.x-k8s.io, kubeflow.org, kueue.x-k8s.io,
           leaderworkerset.x-k8s.io, ray.io, scheduling.volcano.sh, trainer.kubeflow.org]
        apiVersions: ["*"]
        operations: [CREATE, UPDATE, DELETE]
        resources: ["*/*"]
        scope: Namespaced
  matchConditions:
    - {name: actions, expression: "request.userInfo.username == 'system:serviceaccount:warpvane:warpvane-actions'"}
  variables:
    - {name: part, expression: "request.?subResource.orValue('')"}
    - {name: patches, expression: "request.operation == 'UPDATE' && variables.part == ''"}
    - {name: free, expression: "['suspend', 'active', 'priority', 'priorityClassName', 'runPolicy']"}
    - {name: policy, expression: "object.spec.?runPolicy.orValue({})"}
    - {name: oldPolicy, expression: "oldObject.spec.?runPolicy.orValue({})"}
    - {name: notes, expression: "object.metadata.?annotations.orValue({})"}
    - {name: oldNotes, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - message: the system's namespaces and Warpvane's own are left alone
      expression: "!request.namespace.startsWith('kube-') && request.namespace != 'warpvane'"
    - message: the namespace has not opted in with the label warpvane/reclaim=enabled
      expression: >-
        variables.part != 'eviction' || namespaceObject.metadata.?labels[?'warpvane/reclaim'].orValue('') == 'enabled'
    - message: a command may only abort or resume a job
      expression: "request.resource.resource != 'commands' || object.action in ['AbortJob', 'ResumeJob']"
    - message: only the fields that hold work or give it its priority may be changed
      expression: >-
        !variables.patches || (
        object.spec.all(key, key in variables.free || (key in oldObject.spec && object.spec[key] == oldObject.spec[key]))
        && oldObject.spec.all(key, key in variables.free || key in object.spec)
        && variables.policy.all(key, key == 'suspend' || (key in variables.oldPolicy && variables.policy[key] == variables.oldPolicy[key]))
        && variables.oldPolicy.all(key, key == 'suspend' || key in variables.policy)
        && variables.notes.all(key, key == 'kubeflow-resource-stopped' || (key in variables.oldNotes && variables.notes[key] == variables.oldNotes[key]))
        && variables.oldNotes.all(key, key == 'kubeflow-resource-stopped' || key in variables.notes)
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers)
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {name: warpvane-actions}
spec: {policyName: warpvane-actions, validationActions: [Deny]}
