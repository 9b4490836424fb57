#!/bin/bash
# What each of a TrainJob's pods runs: node.sh RUN_FOLDER SCRIPT [ARGUMENTS...]
# Kubeflow sets PET_NNODES and PET_NPROC_PER_NODE, and trainjob.yaml the rest.
set -u

run_folder=$1
shift
least=${MIN_NODES:-$((PET_NNODES > 1 ? PET_NNODES - (PET_NNODES + 7) / 8 : 1))}

# Otherwise the agents keep the first rank's address, even after its pod is lost.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
exec torchrun --nnodes "$least:$PET_NNODES" --max-restarts "${MAX_RESTARTS:-10}" --local-addr "$POD_IP" \
    --rdzv-backend c10d --rdzv-endpoint "$RENDEZVOUS" --rdzv-id megatrain \
    --rdzv-conf is_host=0,last_call_timeout=5,read_timeout=600 \
    "$@" --output_dir "$run_folder"
