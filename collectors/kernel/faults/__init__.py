"""Faults that have no Xid, from the lines of the kernel, Fabric Manager, systemd and nvidia-smi."""
