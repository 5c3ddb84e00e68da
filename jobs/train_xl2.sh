#!/usr/bin/env bash
# The paper's DiT-XL/2 at 256 px, on what `make encode-latents` wrote. It requeues itself until it is done,
# which is after 7 million steps unless you give --steps.
#   sbatch [SBATCH OPTIONS] jobs/train_xl2.sh [OPTIONS OF dit train]
#SBATCH --job-name=train-xl2
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=30G
#SBATCH --requeue
#SBATCH --open-mode=append

export PATH=$PWD/.venv/bin:$PATH
[[ $SLURM_RESTART_COUNT ]] && export PYTHONPATH=slurm-$SLURM_JOB_ID.frozen${PYTHONPATH:+:$PYTHONPATH} # the first start's code
exec dit train dit-xl2-256 --launcher slurm "$@"
