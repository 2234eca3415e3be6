PYTHON ?= python3
# The release that CI runs. Any from 2.6 on may be given: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
# A CUDA 13 build, which runs on the stand-in in tests/nccl. Its venv takes 6 GB.
TORCH_CUDA := torch==2.14.1
SEED ?= 1
DURATION ?= 300
BIN := .venv/bin
# In the recipe for a venv, $(@D) is that venv.
INSTALL ?= $(@D)/bin/pip install --quiet --no-compile
INSTALL_GC_SETTING = cp tests/support/collect_seldom.pth $(@D)/lib/python*/site-packages/
PYTEST := $(BIN)/python -m pytest --dist worksteal
PYTEST_NCCL := .venv-nccl/bin/python -m pytest $(addprefix tests/,nccl agent diagnosis monitor recovery selftest state)
# With this set, each of the thousands of processes that the tests start would compile its modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-nccl test-gpu test-long test-simulation test-kubernetes test-slurm test-dashboard
.PHONY: lint chaos bench setup setup-nccl

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(PYTEST) --numprocesses 3 -m "not (long or nccl or kubernetes or slurm or browser or prometheus)"

test-nccl: setup-nccl
	$(PYTEST_NCCL) --dist worksteal --numprocesses 3 -m nccl

test-gpu: setup-nccl
	$(PYTEST_NCCL) -m gpu

test-long: setup
	scripts/get-trainer-libraries
	$(BIN)/python -c "import lightning, transformers.trainer"
	$(PYTEST) --numprocesses 3 -m "long and not nccl" --ignore tests/simulation

test-simulation: setup
	$(PYTEST) --numprocesses 2 -m long tests/simulation

test-kubernetes: setup
	scripts/get-kubernetes
	$(BIN)/python -c "import kubernetes"
	$(PYTEST) --numprocesses 4 -m kubernetes tests/kubernetes

test-slurm: setup
	$(PYTEST) --numprocesses 6 -m slurm tests/slurm

test-dashboard: setup
	scripts/get-from-apt prometheus promtool
	$(BIN)/python -m pytest -m "browser or prometheus" tests/cli

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

chaos: setup
	$(BIN)/python -m tests.chaos --seed $(SEED) --duration $(DURATION) $(if $(FAULTS),--faults $(FAULTS))

bench: setup
	$(BIN)/pip install --quiet --editable ".[bench]"
	scripts/get-ft-launcher "$(TORCH)"
	$(BIN)/python -m benchmarks $(TABLES)

setup: .venv/compiled
	@scripts/get-etcd

setup-nccl: .venv-nccl/standin
	@scripts/get-etcd

# Importing compiles the modules that are used. pip would compile all of them, which takes longer.
.venv/compiled: .venv/installed
	-$(BIN)/python -c "import elastic_agent.launch.main, torch._dynamo"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	$(INSTALL) --editable ".[dev]"
	$(INSTALL_GC_SETTING)
	touch $@

.venv-nccl/standin: .venv-nccl/installed scripts/build-standin $(wildcard tests/nccl/standin/*.*)
	scripts/build-standin .venv-nccl/bin/python
	touch $@

.venv-nccl/installed: pyproject.toml
	$(PYTHON) -m venv .venv-nccl
	.venv-nccl/bin/pip install --quiet --no-compile "$(TORCH_CUDA)"
	$(INSTALL) --editable ".[test]" nvidia-nvml-dev
	$(INSTALL_GC_SETTING)
	-.venv-nccl/bin/python -c "import elastic_agent.launch.main, torch._dynamo, torch.distributed.fsdp"
	touch $@
