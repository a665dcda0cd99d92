#!/bin/sh
# StallGuard ends a frozen job, and torchrun starts it again.
export STALLGUARD_ABORT_AFTER="${STALLGUARD_ABORT_AFTER:-600}"
exec torchrun --max-restarts 3 --nproc-per-node "${RANKS:-2}" \
    --master-addr 127.0.0.1 --master-port "${MASTER_PORT:-29500}" "$@"
