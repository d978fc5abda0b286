"""Finds each GPU's allocation: from kubelet where there is one, and otherwise from evidence on the node."""
