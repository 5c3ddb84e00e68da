#!/usr/bin/env bash
# LangDiT on what `make tokenize ARGS='--tokenizer Qwen/Qwen3-0.6B-Base'` wrote. It requeues itself until it is done.
#   sbatch [SBATCH OPTIONS] jobs/train_langdit.sh [OPTIONS OF dit train]
#SBATCH --job-name=train-langdit
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-gpu=8
#SBATCH --mem-per-gpu=30G
#SBATCH --requeue
#SBATCH --open-mode=append

export PATH=$PWD/.venv/bin:$PATH
[[ $SLURM_RESTART_COUNT ]] && export PYTHONPATH=slurm-$SLURM_JOB_ID.frozen${PYTHONPATH:+:$PYTHONPATH} # the first start's code
exec dit train langdit-owt --launcher slurm "$@"
