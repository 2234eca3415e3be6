#!/usr/bin/env bash
# Four seats and a spare. Run it from the top of the repository:
#   ETCD=etcd1:2379,etcd2:2379,etcd3:2379 sbatch examples/slurm/train.sbatch
#SBATCH --job-name=train
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@180
set -uo pipefail

export PET_RDZV_ENDPOINT=${ETCD:?set ETCD to the endpoints of an etcd}
export PET_RDZV_ID=slurm-$SLURM_JOB_ID  # A requeue keeps it, and with it the exclusions.

# --no-kill and --kill-on-bad-exit=0 keep the step alive when a node fails, and --wait=0 when an
# agent exits. With no spare left, timeouts.join in the policy ends the run.
srun --no-kill --kill-on-bad-exit=0 --wait=0 \
    resilient run --nnodes 4 --nproc-per-node gpu --rdzv-backend etcd \
    --restart-policy examples/slurm/policy.yaml \
    examples/train.py --checkpoint-dir "checkpoints/$SLURM_JOB_ID" &
step=$!

# Three minutes before the time limit: a planned stop, in which the workers can save.
trap 'resilient stop --reason "the time limit is near" --timeout 150' USR1
while kill -0 "$step" 2>/dev/null; do wait "$step"; done

status() {
    resilient status --json | python -c "import json, sys; s = json.load(sys.stdin); print($1)"
}

case $(status 's["reason"]') in
"the job succeeded"*) exit 0 ;;
*"the time limit is near"*) ;;
"the job failed: "[0-9]*" seats filled"*) ;; # The spares have run out.
*) exit 1 ;;
esac

if ((${SLURM_RESTART_COUNT:-0} >= 20)); then
    echo "not requeued: that has been done 20 times." >&2
    exit 1
fi
bad=$(status '",".join(e["node"] for e in s["excluded"])')
# A job's excluded nodes can be changed only while it is pending, and a requeue ends this script.
trap '' TERM
scontrol requeuehold "$SLURM_JOB_ID"
[ -z "$bad" ] || scontrol update JobId="$SLURM_JOB_ID" ExcNodeList="$bad"
scontrol release "$SLURM_JOB_ID"
