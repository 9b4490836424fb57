# From the repository's folder: docker build -f launch/kubeflow/Dockerfile -t REGISTRY/megatrain .
# Compiled blocks need a C++ compiler, and DeepSpeed's operators need nvcc of PyTorch's CUDA version.
FROM nvidia/cuda:13.0.0-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends ibverbs-providers python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH PIP_NO_CACHE_DIR=1
WORKDIR /opt/megatrain

# PyTorch goes first, because DeepSpeed's build looks for it.
COPY constraints.txt ./
RUN pip install -c constraints.txt torch

COPY pyproject.toml README.md ./
COPY megatrain megatrain
COPY ds_configs ds_configs
RUN pip install -c constraints.txt '.[float8,s3,wandb]'

COPY configs configs
COPY launch launch
