#!/usr/bin/env bash
# A real two-node SLURM cluster on this machine, on loopback, as the user who runs this.
#
#   eval "$(tests/slurm/cluster.sh start DIR)"
#   tests/slurm/cluster.sh stop DIR
#
# It needs Debian's slurmctld, slurmd, slurm-client and munge. Keep DIR short: it holds sockets.
# Jobs in the partition `urgent` pre-empt those in `ci`.
set -euo pipefail
[[ $# == 2 && $1 =~ ^(start|stop)$ ]] || { echo "usage: $0 start|stop DIR" >&2; exit 2; }
mkdir -p "$2"
dir=$(cd "$2" && pwd)
export SLURM_CONF=$dir/slurm.conf PATH=$PATH:/usr/sbin

wait_for() {
    for _ in $(seq 150); do
        if eval "$1" 2>/dev/null; then return; fi
        sleep 0.2
    done
    return 1
}

stop() {
    if [[ -s $dir/slurmctld.pid ]]; then
        timeout 10 scancel --me --full --signal=KILL 2>/dev/null || true
        timeout 10 scancel --me 2>/dev/null || true
        wait_for '[[ -z $(timeout 5 squeue -h) ]]' || true
    fi
    for file in "$dir"/{slurmd-n1,slurmd-n2,slurmctld,munged}.pid; do
        if [[ -s $file ]] && pid=$(<"$file") && kill "$pid" 2>/dev/null; then
            wait_for "[[ \$(ps -o stat= -p $pid) != [^Z]* ]]" || kill -KILL "$pid"
        fi
        rm -f "$file"
    done
}

start() {
    for program in munged slurmctld slurmd sbatch; do
        command -v $program >/dev/null || {
            echo "$program is missing: apt-get install slurmctld slurmd slurm-client munge" >&2
            exit 1
        }
    done
    read -r controller first second < <(python3 -c '
import socket
held = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(one.getsockname()[1] for one in held))')
    mkdir -p "$dir"/{state,spool-n1,spool-n2}
    node="NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=16 RealMemory=8000"
    cat >"$SLURM_CONF" <<EOF
ClusterName=meshmoe
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort=$controller
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
# With the default expiry a requeued job waits for 120 s.
AuthInfo=socket=$dir/munge.sock,cred_expire=10
SlurmUser=$(id -un)
SlurmdUser=$(id -un)
StateSaveLocation=$dir/state
SlurmdSpoolDir=$dir/spool-%n
SlurmctldPidFile=$dir/slurmctld.pid
SlurmdPidFile=$dir/slurmd-%n.pid
SlurmctldLogFile=$dir/slurmctld.log
SlurmdLogFile=$dir/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
MinJobAge=3600
ReturnToService=2
NodeName=n1 Port=$first $node
NodeName=n2 Port=$second $node
PartitionName=ci Nodes=n1,n2 Default=YES MaxTime=INFINITE State=UP PriorityTier=1 GraceTime=60
PartitionName=urgent Nodes=n1,n2 MaxTime=INFINITE State=UP PriorityTier=2 PreemptMode=OFF
EOF
    (umask 077 && head -c 128 /dev/urandom >"$dir/munge.key")
    munged --force --key-file="$dir/munge.key" --socket="$dir/munge.sock" \
        --pid-file="$dir/munged.pid" --log-file="$dir/munged.log" --seed-file="$dir/munged.seed"
    slurmctld -c
    # The nodes claim more cores than there are. Ranks that share a core need batch scheduling.
    chrt --batch 0 slurmd -N n1
    chrt --batch 0 slurmd -N n2
    wait_for '[[ $(timeout 5 sinfo -h -p ci -t idle -o %D) == 2 ]]' || {
        tail -n 20 "$dir"/*.log
        stop
        exit 1
    }
}

"$1" >&2
if [[ $1 == start ]]; then
    # The nodes' names do not resolve, and the ranks are to stay on loopback.
    printf 'export SLURM_CONF=%q MASTER_ADDR=127.0.0.1\n' "$SLURM_CONF"
fi
