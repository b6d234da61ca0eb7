#!/usr/bin/env bash
# Partitions, trains or infers under Slurm, from an environment that has unified-gnn on every node:
#
#   sbatch --nodes=8 --gpus-per-node=4 --time=4:00:00 launch/slurm.sh train config=ugnn.yaml
#
# RANKS is the number on each node; by default, the GPUs that were asked for there, or 1. SIGTERM comes two minutes
# before the time limit, and training then saves its step. The same command resumes, and so does a job that Slurm
# requeues. RESTARTS is how often the ranks are started again after a failure (3).
#SBATCH --job-name=ugnn
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --signal=TERM@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

if [[ ! ${1:-} =~ ^(partition|train|infer|doctor)$ ]]; then
    echo "usage: sbatch --nodes=N slurm.sh partition|train|infer|doctor [key=value ...]" >&2
    exit 2
fi
if [[ $1 == doctor ]]; then RESTARTS=0; fi # A failed check would only fail again.
if [[ $1 == partition ]]; then export RANKS=${RANKS:-1}; fi # Its threads take all the cores.

# torchrun would kill a rank 30 s after SIGTERM, perhaps while it saves. torch 2.11 would refuse this as an option.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-110}

# With --exclusive this script sees all of a node's GPUs, and a task only those that were asked for. So the task counts.
# shellcheck disable=SC2016
task='exec torchrun --nproc-per-node="${RANKS:-${SLURM_GPUS_ON_NODE:-1}}" "$@"'

# This script runs on the job's first node. The port follows from the job, so that two jobs seldom want the same.
SLURM_GPUS_ON_NODE='' srun --cpus-per-task="$SLURM_CPUS_ON_NODE" --kill-on-bad-exit bash -c "$task" torchrun \
    --nnodes="$SLURM_JOB_NUM_NODES" --max-restarts="${RESTARTS:-3}" --rdzv-backend=c10d --rdzv-id="$SLURM_JOB_ID" \
    --rdzv-endpoint="${RENDEZVOUS:-$(hostname):$((20000 + SLURM_JOB_ID % 10000))}" --no-python ugnn "$@"
