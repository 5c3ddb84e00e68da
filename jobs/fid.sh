#!/usr/bin/env bash
# Samples to a score.
#   sbatch [SBATCH OPTIONS] jobs/fid.sh SAMPLES REFERENCE [OPTIONS OF dit fid]
#SBATCH --job-name=fid
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=30G
#SBATCH --requeue
#SBATCH --open-mode=append

export PATH=$PWD/.venv/bin:$PATH
[[ $SLURM_RESTART_COUNT ]] && export PYTHONPATH=slurm-$SLURM_JOB_ID.frozen${PYTHONPATH:+:$PYTHONPATH} # the first start's code
exec dit fid --launcher slurm "$@"
