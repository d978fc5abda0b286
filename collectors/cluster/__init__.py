"""The Kubernetes watcher. It only ever reads."""
