PYTHON ?= python3
# The release that CI runs. Any from 2.6 on may be given: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
# Two CUDA 13 builds run on the stand-in in tests/nccl, each in a venv of 6 GB. This one is the last
# with the original NCCL backend as its default. tests/nccl/requirements.txt names the newest.
TORCH_ORIGINAL_NCCL := torch==2.14.1
# The tests that every target leaves out. `make test-all` leaves out none.
UNLESS := and not exhaustive
SEED ?= 1
DURATION ?= 300
BIN := .venv/bin
# In the recipe for a venv, $(@D) is that venv.
INSTALL ?= $(@D)/bin/pip install --quiet --no-compile
INSTALL_TEST_SETTINGS = cp tests/support/site/tested_process.* $(@D)/lib/python*/site-packages/
# Tests are handed out one by one, in the order that tests/conftest.py gives them.
RUN_PYTEST := -m pytest --dist load --maxschedchunk 1
PYTEST := $(BIN)/python $(RUN_PYTEST)
PYTEST_NCCL := $(RUN_PYTEST) $(addprefix tests/,nccl agent diagnosis health monitor recovery selftest state)
# With this set, each of the thousands of processes that the tests start would compile its modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-nccl test-gpu test-long test-simulation test-kubernetes test-slurm test-dashboard
.PHONY: test-docs test-all docs reference lint chaos bench setup setup-nccl

demo: setup
	$(BIN)/python examples/demo.py

# These tests wait for about half of their time, so it takes five at once to keep two cores busy.
test: setup
	$(PYTEST) --dist worksteal --numprocesses 5 -m "not (long or nccl or kubernetes or slurm or browser or prometheus or docs) $(UNLESS)"

# A test that is marked both `exhaustive` and `both_backends` runs only on the original backend.
test-nccl: setup-nccl
	.venv-nccl2/bin/python $(PYTEST_NCCL) --numprocesses 3 -m "nccl $(UNLESS)"
	.venv-nccl/bin/python $(PYTEST_NCCL) --numprocesses 3 -m "nccl $(if $(UNLESS),and both_backends)"

test-gpu: setup-nccl
	.venv-nccl2/bin/python $(PYTEST_NCCL) -m gpu
	.venv-nccl/bin/python $(PYTEST_NCCL) -m gpu

# Three of these keep two cores busy. The other long tests wait more.
BUSY := tests/chaos tests/frameworks tests/selftest
test-long: setup
	scripts/get-trainer-libraries
	$(BIN)/python -c "import lightning, transformers.trainer"
	$(PYTEST) --numprocesses 3 -m "long $(UNLESS)" $(BUSY)
	$(PYTEST) --numprocesses 5 -m "long $(UNLESS)" $(addprefix --ignore ,$(BUSY) tests/simulation)

test-simulation: setup
	$(PYTEST) --numprocesses 2 -m long tests/simulation

test-kubernetes: setup
	scripts/get-kubernetes
	$(BIN)/python -c "import kubernetes"
	$(PYTEST) --numprocesses 4 -m "kubernetes $(UNLESS)" tests/kubernetes

test-slurm: setup
	$(PYTEST) --numprocesses 6 -m "slurm $(UNLESS)" tests/slurm

test-dashboard: setup
	scripts/get-from-apt prometheus promtool
	$(BIN)/python -m pytest -m "browser or prometheus" tests/cli

test-docs: setup docs
	scripts/get-trainer-libraries
	scripts/get-from-apt prometheus promtool
	scripts/get-from-apt etcd-client etcdctl
	$(PYTEST) --numprocesses 3 -m "docs $(UNLESS)" tests/docs

docs: .venv/installed
	$(BIN)/mkdocs build --strict

reference: .venv/installed
	$(BIN)/python -m scripts.manual.reference

test-all:
	$(MAKE) UNLESS= test test-simulation test-docs test-dashboard test-kubernetes test-slurm test-nccl test-long

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache --no-logo
	$(BIN)/mypy

chaos: setup
	$(BIN)/python -m tests.chaos --seed $(SEED) --duration $(DURATION) \
		$(if $(FAULTS),--faults $(FAULTS)) $(if $(STATE),--state) $(if $(BAD_STEPS),--bad-steps)

bench: setup
	$(BIN)/pip install --quiet --editable ".[bench]"
	scripts/get-ft-launcher "$(TORCH)"
	$(BIN)/python -m benchmarks $(TABLES)

setup: .venv/compiled
	@scripts/get-etcd

setup-nccl: .venv-nccl/standin .venv-nccl2/standin
	@scripts/get-etcd

# Importing compiles the modules that are used. pip would compile all of them, which takes longer.
.venv/compiled: .venv/installed
	-$(BIN)/python -c "import elastic_agent.launch.main, torch._dynamo"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	$(INSTALL) --editable ".[dev]"
	$(INSTALL_TEST_SETTINGS)
	touch $@

%/standin: %/installed scripts/build-standin $(wildcard tests/nccl/standin/*.*)
	$(INSTALL_TEST_SETTINGS)
	scripts/build-standin $(@D)/bin/python
	-$(@D)/bin/python -c "import elastic_agent.launch.main, torch._dynamo, torch.distributed.fsdp"
	touch $@

.venv-nccl/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --no-compile "$(TORCH_ORIGINAL_NCCL)"
	$(INSTALL) --editable ".[test]" nvidia-nvml-dev
	touch $@

.venv-nccl2/installed: pyproject.toml tests/nccl/requirements.txt
	$(PYTHON) -m venv $(@D)
	$(INSTALL) --requirement tests/nccl/requirements.txt --editable ".[test]" nvidia-nvml-dev
	touch $@
