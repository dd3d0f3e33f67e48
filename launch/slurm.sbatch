#!/usr/bin/env bash
# Runs a command on several GPU nodes, one process per GPU. From the checkout, with .venv installed:
#
#   sbatch --nodes=4 launch/slurm.sbatch train --config=configs/pod.py --workdir=/shared/run
#
# Flags of sbatch override the lines below. A node's GPUs are divided among its tasks.
#
#SBATCH --job-name=point_jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --mem-per-cpu=6G
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

[[ $# -gt 0 ]] || { echo "Error: name a command, such as: train --config=FILE" >&2; exit 1; }
status=0
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
  "${PYTHON:-.venv/bin/python}" -u -m "point_jax.$1" "${@:2}" || status=$?

# Status 143 means that the command saved its state on the SIGTERM before a preemption or the time
# limit. A failure is not requeued, and neither is scancel, whose SIGTERM also ends this script.
# The other commands save no state, so they would restart and reach the same limit.
if [[ $status -eq 143 && $1 =~ ^(train|predict|ablate)$ ]]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
