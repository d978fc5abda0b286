"""The Kubernetes watcher, which only ever reads, and the reporting that it shares with Slurm's."""
