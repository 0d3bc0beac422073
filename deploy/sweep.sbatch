#!/bin/bash
# The arguments are those of `histopick evaluate`, with --results DIR. Submit with histopick's
# environment active: once as an array, which scores, and once plainly, which gathers.
#   shards=$(sbatch --parsable --array=0-7 deploy/sweep.sbatch ARGUMENTS)
#   sbatch --dependency=afterany:$shards deploy/sweep.sbatch ARGUMENTS
# To repeat one shard of those: SHARDS=8 sbatch --array=3 deploy/sweep.sbatch ARGUMENTS
#SBATCH --job-name=histopick-sweep
#SBATCH --gres=gpu:1
#SBATCH --cpus-per-task=8
#SBATCH --mem=48G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120
set -euo pipefail

# A shard packs its tiles here, so it should be the node's own disk.
export TMPDIR="${SLURM_TMPDIR:-${TMPDIR:-/tmp}}"

if [[ -n "${SLURM_ARRAY_TASK_ID:-}" ]]; then
    set -- "$@" --shard "$SLURM_ARRAY_TASK_ID/${SHARDS:-$SLURM_ARRAY_TASK_COUNT}"
fi

# One task of an array has the array's own id, which would requeue them all.
job=${SLURM_ARRAY_TASK_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-${SLURM_JOB_ID:-}}

# Slurm requeues a job that is preempted, but not one that reaches its time limit.
trap 'kill "$!"; wait "$!" || true; scontrol requeue "$job"; exit' USR1
trap 'kill "$!"; wait "$!"; exit' TERM

histopick evaluate --in-place "$@" &
wait "$!"
