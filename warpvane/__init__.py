"""The application: the command line, the dashboard, reports, cluster actions and the simulator."""
