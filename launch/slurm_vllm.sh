#!/bin/bash
# RL in one Slurm job: the last SERVER_NODES nodes serve with vLLM, and the others train as under slurm.sh.
#
#   VLLM=/path/to/bin/vllm SERVER_NODES=1 sbatch --nodes 4 --gpus-per-node 8 --time 24:00:00 \
#       launch/slurm_vllm.sh MODEL RUN_FOLDER launch/rl.py --config run.yaml --rl.max_lag 1
#
# Submit it from the repository's folder. VLLM_FLAGS go to each server, as in "--data-parallel-size 8",
# and under LoRA they include "--enable-lora --max-lora-rank RANK".
#
#SBATCH --job-name=megatrain
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@600
set -u

mapfile -t hosts < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
trainers=$((${#hosts[@]} - ${SERVER_NODES:-1}))
if (($# < 3 || trainers < 1)); then
    echo "usage: sbatch --nodes MORE_THAN_SERVER_NODES launch/slurm_vllm.sh MODEL RUN_FOLDER SCRIPT [ARGUMENTS...]" >&2
    exit 2
fi
model=$1
shift
port=${SERVER_PORT:-8000}
read -ra flags <<<"${VLLM_FLAGS:-}"
updates_adapters=0
for index in "${!flags[@]}"; do
    [[ ${flags[index]} == --enable-lora ]] && updates_adapters=1
    # vLLM takes only these ranks, so the next one up is given.
    if [[ "${flags[*]:index:2} " =~ ^--max-lora-rank([ =])([0-9]+)\  ]]; then
        for rank in 1 8 16 32 64 128 256 320 512 "${BASH_REMATCH[2]}"; do ((rank >= BASH_REMATCH[2])) && break; done
        [[ ${BASH_REMATCH[1]} == = ]] && flags[index]=--max-lora-rank=$rank || flags[index + 1]=$rank
    fi
done

urls=()
for host in "${hosts[@]:trainers}"; do
    # Data parallelism would start an API server for each engine, and vLLM then refuses to update adapters.
    VLLM_SERVER_DEV_MODE=1 VLLM_ALLOW_RUNTIME_LORA_UPDATING=$updates_adapters \
        srun --nodes=1 --ntasks=1 --nodelist="$host" \
        "${VLLM:-vllm}" serve "$model" --host "$host" --port "$port" --api-server-count 1 \
        --logprobs-mode processed_logprobs --generation-config vllm "${flags[@]}" &
    urls+=("\"http://$host:$port\"")
done

IFS=,
export TRAINING_HOSTS="${hosts[*]:0:trainers}"
servers="[${urls[*]}]"
unset IFS
# The servers end with the job. A large model takes them minutes to load.
exec bash launch/slurm.sh "$@" --rl.server "$servers" --rl.server_wait "${SERVER_WAIT:-20 min}"
