"""The dashboard, the API and the metrics, over HTTP."""
