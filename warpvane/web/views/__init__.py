"""What the dashboard, the API and the metrics show, worked out from the database. No HTTP."""
