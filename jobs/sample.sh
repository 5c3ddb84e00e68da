#!/usr/bin/env bash
# Weights to sample shards.
#   sbatch [SBATCH OPTIONS] jobs/sample.sh MODEL OUT [OPTIONS OF dit sample]
#SBATCH --job-name=sample
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=30G
#SBATCH --requeue
#SBATCH --open-mode=append

export PATH=$PWD/.venv/bin:$PATH
[[ $SLURM_RESTART_COUNT ]] && export PYTHONPATH=slurm-$SLURM_JOB_ID.frozen${PYTHONPATH:+:$PYTHONPATH} # the first start's code
exec dit sample --launcher slurm "$@"
