#!/bin/sh
# horovodrun does not restart a job, so this does: up to three times, and only if StallGuard aborted it.
export STALLGUARD_ABORT_AFTER="${STALLGUARD_ABORT_AFTER:-600}"
for _ in 1 2 3 4; do
    horovodrun --gloo -np "${RANKS:-2}" --network-interface "${INTERFACE:-lo}" python "$@" && exit 0
    stallguard report --json | grep -q '"outcome": "aborted"' || break
done
exit 1
