"""Slurm. A job's batch step supervises it: it holds the lease, starts the ranks, and decides whether to requeue."""
