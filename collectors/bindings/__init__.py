"""Who holds each GPU: kubelet's word where there is one, and otherwise the evidence on the node."""
