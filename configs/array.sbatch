#!/usr/bin/env bash
# A job array that shares one output, with no scheduler: sbatch configs/array.sbatch job.yaml
# A pre-empted part is requeued and continues. The last part to end publishes the output.
#SBATCH --job-name=haloconv
#SBATCH --array=1-8
#SBATCH --cpus-per-task=16
#SBATCH --mem=64G
#SBATCH --gres=gpu:1
#SBATCH --time=04:00:00
#SBATCH --requeue
set -euo pipefail

# To submit only some parts again, give the whole array's size as the second argument.
exec haloconv run "$1" --part "$SLURM_ARRAY_TASK_ID/${2:-8}"
