#!/bin/bash
#SBATCH --ntasks=2
#SBATCH --requeue
#SBATCH --open-mode=append
# Requeues the job if StallGuard aborted it, and only then. Usage: sbatch train.sbatch SCRIPT [ARGUMENTS...]

export STALLGUARD_ABORT_AFTER="${STALLGUARD_ABORT_AFTER:-600}"
export STALLGUARD_DIR="${STALLGUARD_DIR:-$PWD/stallguard_logs/$SLURM_JOB_ID}"
export MASTER_ADDR="${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)}"
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))

srun --kill-on-bad-exit bash -c 'RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS exec python "$@"' python "$@"
status=$?

if ((status != 0 && ${SLURM_RESTART_COUNT:-0} < 3)) && stallguard report --json | grep -q '"outcome": "aborted"'; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
