"""The Slurm launcher. A job's batch step holds the lease, starts the ranks, and decides whether to requeue.

submitit writes and submits the batch scripts and arrays. Its requeueing is not used: it runs inside a signal handler on
one rank, where no collective can save a checkpoint. Nor is its waiting, which never sees a killed job end on a cluster
without `sacct`.
"""
