#!/usr/bin/env bash
# Installs the oldest PyTorch that we support into the folder $1, for tests on a CPU with PYTHONPATH=$1.
# PyPI has only its CUDA build. Empty libraries stand in for the 2 GB of CUDA's that such tests never call.
set -euo pipefail
folder=$1
[ -f "$folder/sitecustomize.py" ] && exit
"$(dirname "$0")/../.venv/bin/pip" install -q --upgrade --no-deps --target "$folder" \
  torch==2.11.0 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-cupti==13.0.*'
for name in $(ldd "$folder/torch/lib/libtorch_python.so" 2>/dev/null | awk '/not found/ {print $1}' | sort -u); do
  gcc -shared -x c /dev/null -o "$folder/torch/lib/$name"
done
echo "import os, sys; sys.setdlopenflags(os.RTLD_LAZY)" >"$folder/sitecustomize.py"
