"""Saved kernel logs: dmesg, syslog, the journal and bug reports."""
