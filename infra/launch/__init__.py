"""Running jobs: on this machine, under Slurm or on Ray. A job is one gang of ranks, or independent pieces."""
