# Read-only roles for the two collectors. Run `collect-cluster` as warpvane-collect-cluster.
apiVersion: v1
kind: Namespace
metadata: {name: warpvane}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: warpvane-collect-cluster, namespace: warpvane}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-collect-cluster}
rules:
  # Without this right the watcher exits. Without any of the others it warns, and sees less.
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  # To follow a pod up to its top owner, and for the team and class labels on the way. Only metadata is
  # fetched, except that a Job is read whole, to see whether its pods are ranks.
  - {apiGroups: [""], resources: [namespaces], verbs: [get]}
  - {apiGroups: [apps], resources: [daemonsets, deployments, replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [cronjobs, jobs], verbs: [get]}
  - {apiGroups: [batch.volcano.sh], resources: [jobs], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [kubeflow.org], resources: [mpijobs, notebooks, pytorchjobs, tfjobs], verbs: [get]}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: [get]}
  - {apiGroups: [leaderworkerset.x-k8s.io], resources: [leaderworkersets], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters, rayjobs, rayservices], verbs: [get]}
  # Work that waits before it has pods.
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
  # What autoscalers, resource quotas and Volcano's queues say about work that waits.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-collect-cluster}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-collect-cluster}
subjects: [{kind: ServiceAccount, name: warpvane-collect-cluster, namespace: warpvane}]
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: warpvane-collect, namespace: warpvane}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-collect}
rules:
  # To let go of the driver when the GPU Operator marks the node.
  - {apiGroups: [""], resources: [nodes], verbs: [get, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-collect}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-collect}
subjects: [{kind: ServiceAccount, name: warpvane-collect, namespace: warpvane}]
