#!/bin/bash
# Starts a SLURM cluster of one node in the current folder, runs one batch job on it, and prints the job's output.
set -eu
here=$(mktemp -d /tmp/slurm.XXXXXX)
chmod 755 "$here"
export SLURM_CONF=$here/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$here/munge.socket,cred_expire=10
StateSaveLocation=$here
SlurmdSpoolDir=$here/spool
SlurmctldPidFile=$here/slurmctld.pid
SlurmdPidFile=$here/slurmd.pid
ProctrackType=proctrack/linuxproc
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=all Nodes=ALL Default=YES
CONF
# SLURM resolves addresses only on a host that has one besides 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
mungekey --create --keyfile "$here/munge.key"
munged --foreground --force --socket "$here/munge.socket" --key-file "$here/munge.key" \
    --pid-file "$here/munge.pid" --seed-file "$here/munge.seed" 2>munge.log &
until [ -S "$here/munge.socket" ]; do sleep 0.1; done
slurmctld -D >slurmctld.log 2>&1 &
slurmd -D >slurmd.log 2>&1 &
trap 'kill $(jobs -p); wait; rm -rf "$here"' EXIT
until sinfo -h 2>/dev/null | grep -q idle; do sleep 0.5; done
job=$(sbatch --parsable --output job.out "$@")
until scontrol show job "$job" | grep -qE 'JobState=(COMPLETED|FAILED)'; do sleep 1; done
cat job.out
scontrol show job "$job" | grep -q JobState=COMPLETED
