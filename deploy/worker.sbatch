#!/bin/bash
# sbatch --array=1-8 deploy/worker.sbatch FILE [POOL]
# FILE sets the stores' HISTOPICK_* variables. Submit with histopick's environment active.
#SBATCH --job-name=histopick-worker
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail
umask 077  # the cache holds tiles

set -a
source "${1:?name the file with the HISTOPICK_* variables}"
set +a

# The cache belongs on the node's own disk. The user's workers on one node share it.
export HISTOPICK_HOME="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/histopick-$(id -u)"

# One task of an array has the array's own id, which would requeue them all.
job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-${SLURM_JOB_ID:-}}

# Slurm requeues a job that is preempted, but not one that reaches its time limit.
trap 'kill "$!"; wait "$!" || true; scontrol requeue "$job"; exit' USR1
trap 'kill "$!"; wait "$!"; exit' TERM

# When it is stopped it hands its job back. Idle, it frees the GPU.
histopick worker --pool "${2:-gpu}" --idle "${IDLE_SECONDS:-600}" &
wait "$!"
