"""The Slurm watcher. It only ever reads."""
