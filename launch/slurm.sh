#!/usr/bin/env bash
# Trains or infers under Slurm, from an environment that has unified-gnn on every node:
#
#   sbatch --nodes=8 --gpus-per-node=4 --time=4:00:00 launch/slurm.sh train config=ugnn.yaml
#
# RANKS is the number on each node; by default, its GPUs, or 1. SIGTERM comes two minutes before the time limit, and
# training then saves its step. The same command resumes, and so does a job that Slurm requeues.
#SBATCH --job-name=ugnn
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ ${1:-} != train && ${1:-} != infer ]]; then
    echo "usage: sbatch --nodes=N slurm.sh train|infer [key=value ...]" >&2
    exit 2
fi

# This script runs on the job's first node. The port follows from the job, so that two jobs seldom want the same.
srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit \
    torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${RANKS:-${SLURM_GPUS_ON_NODE:-1}}" \
    --max-restarts="${RESTARTS:-3}" --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${RENDEZVOUS:-$(hostname):$((20000 + SLURM_JOB_ID % 10000))}" --no-python ugnn "$@"
