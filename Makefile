# Each target sets up .venv first, with the versions in constraints.txt.
PYTHON ?= python3
export PATH := $(CURDIR)/.venv/bin:$(PATH)

.PHONY: install demo pipeline test lint gpu-check

install: .venv/installed

# ARGS takes further flags.
demo: .venv/installed
	deepspeed launch/pretrain.py --ds_config zero3.json $(ARGS)

pipeline: .venv/installed
	megatrain run configs/pipeline.yaml

test: .venv/installed-dev
	pytest -q -n auto --maxprocesses 8 --dist worksteal

lint: .venv/installed-dev
	ruff check
	ruff format --check
	mypy
	lint-imports

# It installs nothing, so that it also runs in a cluster's own environment. It needs pytest-xdist.
gpu-check:
	$(PYTHON) -c "import torch; assert torch.cuda.is_available(), 'PyTorch sees no GPU'"
	$(PYTHON) tools/gpu_check.py $(ARGS)

# PyTorch goes first, because DeepSpeed's build looks for it.
.venv/installed: pyproject.toml constraints.txt
	test -x .venv/bin/python || $(PYTHON) -m venv .venv
	.venv/bin/pip install -q -c constraints.txt torch
	.venv/bin/pip install -q -c constraints.txt -e .
	touch $@

.venv/installed-dev: .venv/installed
	.venv/bin/pip install -q -c constraints.txt -e '.[dev]'
	touch $@
