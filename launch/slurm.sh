#!/bin/bash
# Trains on every node of a Slurm job, goes on when a node is lost, saves before the job's time is up, and requeues it.
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh RUN_FOLDER launch/pretrain.py --config run.yaml
#
# What follows RUN_FOLDER goes to torchrun. MIN_NODES, RANKS_PER_NODE, MAX_RESTARTS, GRACE_S and PORT change the
# defaults below.
#
#SBATCH --job-name=megatrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u

if (($# < 2)); then
    echo "usage: sbatch [OPTIONS] launch/slurm.sh RUN_FOLDER SCRIPT [ARGUMENTS...]" >&2
    exit 2
fi
run_folder=$1
shift
mkdir -p -- "$run_folder" || exit 2
# slurm_vllm.sh keeps some of the job's hosts for its servers.
hosts=${TRAINING_HOSTS:-$(scontrol show hostnames "$SLURM_JOB_NODELIST" | paste -s -d ,)}
nodes=$(tr , '\n' <<<"$hosts" | wc -l)
least=${MIN_NODES:-$((nodes > 1 ? nodes - (nodes + 7) / 8 : 1))}
port=${PORT:-29400}

status() { grep -so "\"$1\": \"\?[a-z0-9]*" -- "$run_folder/status.json" | grep -o '[a-z0-9]*$'; }
first_step=$(status step)

# Snapshots are on, unless the arguments or their configuration file say how often.
snapshots=(--checkpoint.snapshot_every 10)
previous=
for word in "$@"; do
    [[ $previous == --config || $word == --config=* ]] && word=$(grep -sv '^ *#' -- "${word#--config=}")
    [[ $word == *snapshot_every* ]] || ((nodes == 1)) && snapshots=()
    previous=$word
done

# Unlike a signal, the STOP file sets off no launcher's countdown to a kill.
out_of_time=false is_signalled=false
trap 'out_of_time=true; touch -- "$run_folder/STOP"' USR1
# On preemption Slurm signals torchrun too, and requeues by itself. This script only has to outlast the save.
trap is_signalled=true TERM

# torchrun's agents meet in a store, which must outlive any of them.
(trap '' TERM USR1 && exec python -c "import signal, torch.distributed as dist
store = dist.TCPStore('localhost', $port, is_master=True, wait_for_workers=False)
signal.pause()") &
trap "kill -KILL $!" EXIT

# As a variable, since older versions of torchrun refuse the flag.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE_S:-600}
# Otherwise the agents keep the first rank's address, even after its node is lost.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
srun --no-kill --kill-on-bad-exit=0 --wait=0 --nodes="$nodes" --ntasks="$nodes" --nodelist="$hosts" torchrun \
    --nnodes "$least:$nodes" --nproc-per-node "${RANKS_PER_NODE:-auto}" --max-restarts "${MAX_RESTARTS:-10}" \
    --rdzv-backend c10d --rdzv-endpoint "${SLURMD_NODENAME:-$(hostname)}:$port" --rdzv-id "$SLURM_JOB_ID" \
    --rdzv-conf is_host=0,last_call_timeout=5 \
    "$@" "${snapshots[@]}" --output_dir "$run_folder" &
training=$!

# A trapped signal ends a wait early.
while kill -0 "$training" 2>/dev/null; do
    wait "$training"
done
wait "$training"
code=$?

$out_of_time && rm -f -- "$run_folder/STOP"
last_step=$(status step)
has_advanced=$((${last_step:-0} > ${first_step:-0}))
case $(status status) in
finished) ((has_advanced)) && code=0 ;; # srun also reports the nodes that were lost on the way.
stopped) $out_of_time && scontrol requeue "$SLURM_JOB_ID" ;;
# Other nodes may do better. A fault that repeats gets no further, and so ends the job the second time.
*) ((has_advanced)) && ! $is_signalled && scontrol requeue "$SLURM_JOB_ID" ;;
esac
exit "$code"
