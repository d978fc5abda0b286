"""From a collector to its destination, by way of a spool."""
