# GKE Standard installs the driver in a folder of the node, and gives it only to pods that ask for a GPU.
collector:
  driverDir: /home/kubernetes/bin/nvidia
  # GKE has no RuntimeClass named nvidia, and a pod that named it would be refused.
  runtimeClassName: ""
