"""Tells kube-scheduler which nodes are healthy and quiet."""
