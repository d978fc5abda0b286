"""Incidents from the driver's Xid and SXid lines."""
