# Read-only roles for the two collectors. Apply it with the namespace `warpvane` in place.
apiVersion: v1
kind: ServiceAccount
metadata: {name: warpvane-collect-cluster, namespace: warpvane}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: warpvane-collect-cluster}
rules:
  - {apiGroups: [""], resources: [pods, nodes], verbs: [list, watch]}
  # To follow a pod up to its top owner.
  - {apiGroups: [apps], resources: [replicasets, statefulsets], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
  # Work that waits before it has pods.
  - {apiGroups: [scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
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
  - {apiGroups: [""], resources: [nodes], verbs: [watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: warpvane-collect}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: warpvane-collect}
subjects: [{kind: ServiceAccount, name: warpvane-collect, namespace: warpvane}]
