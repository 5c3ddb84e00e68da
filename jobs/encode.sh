#!/usr/bin/env bash
# Images to latent shards. Default: the site file's ImageNet.
#   sbatch [SBATCH OPTIONS] jobs/encode.sh [SOURCE OUT] [OPTIONS OF dit encode]
#SBATCH --job-name=encode
#SBATCH --nodes=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=30G
#SBATCH --requeue
#SBATCH --open-mode=append

export PATH=$PWD/.venv/bin:$PATH
[[ $SLURM_RESTART_COUNT ]] && export PYTHONPATH=slurm-$SLURM_JOB_ID.frozen${PYTHONPATH:+:$PYTHONPATH} # the first start's code
exec dit encode --launcher slurm "$@"
