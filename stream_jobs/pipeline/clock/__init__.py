"""The log's own time, which is the only clock that the pipeline has."""
