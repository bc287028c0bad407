#!/bin/bash
# Trains for as many time limits as it takes. From the root of a clone that all nodes share:
#
#   sbatch examples/train.sbatch --config llama8b.toml
#
# Options before the script's name replace those below: sbatch --nodes=4 --partition=gpu examples/...

#SBATCH --job-name=torchft
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
# Ten minutes for one step and one save. Without "B:", Slurm signals the tasks and not this script.
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append

export MAX_RESTARTS=${MAX_RESTARTS:-2}

# Whatever the cluster's defaults, a node that exits first must not end one that is still saving.
srun --kill-on-bad-exit=0 --wait=0 ./run_train.sh "$@"
code=$?

# 75: saved and stopped. scancel ends this script too, so a cancelled job never gets here.
if [[ $code == 75 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
