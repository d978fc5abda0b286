"""Parts that run beside a long-running command: alerting, retention, monitoring and the demo's fleet."""
