#!/bin/bash
# Trains on every node of a Slurm job, saves before the job's time is up, and requeues it.
#
#   sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 launch/slurm.sh RUN_FOLDER launch/pretrain.py --config run.yaml
#
# What follows RUN_FOLDER goes to torchrun. RANKS_PER_NODE, MAX_RESTARTS, GRACE_S and PORT change the defaults below.
#
#SBATCH --job-name=megatrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --mem=0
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
first_host=${hosts%%,*}
nodes=$(tr , '\n' <<<"$hosts" | wc -l)

# Unlike a signal, the STOP file sets off no launcher's countdown to a kill.
out_of_time=false
trap 'out_of_time=true; touch -- "$run_folder/STOP"' USR1
# On preemption Slurm signals torchrun too, and requeues by itself. This script only has to outlast the save.
trap : TERM

# As a variable, since older versions of torchrun refuse the flag.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE_S:-600}
srun --kill-on-bad-exit=1 --nodes="$nodes" --ntasks="$nodes" --nodelist="$hosts" torchrun \
    --nnodes "$nodes" --nproc-per-node "${RANKS_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_host:${PORT:-29400}" --rdzv-id "$SLURM_JOB_ID" \
    --max-restarts "${MAX_RESTARTS:-3}" \
    "$@" --output_dir "$run_folder" &
training=$!

# A trapped signal ends a wait early.
while kill -0 "$training" 2>/dev/null; do
    wait "$training"
done
wait "$training"
code=$?

if $out_of_time; then
    rm -f -- "$run_folder/STOP"
    if grep -qs '"status": "stopped"' -- "$run_folder/status.json"; then
        scontrol requeue "$SLURM_JOB_ID"
    fi
fi
exit "$code"
