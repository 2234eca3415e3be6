PYTHON ?= python3
# The release that CI runs. Any from 2.6 on may be given: make test TORCH=torch==2.6.0
TORCH ?= torch==2.13.0
SEED ?= 1
DURATION ?= 300
BIN := .venv/bin
INSTALL ?= $(BIN)/pip install --quiet --no-compile
PYTEST := $(BIN)/python -m pytest --dist worksteal
# Or each of the thousands of processes that the tests start would compile its modules anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long test-kubernetes test-browser lint chaos bench setup

demo: setup
	$(BIN)/python examples/demo.py

test: setup
	$(PYTEST) --numprocesses 3 -m "not (long or kubernetes or browser)"

test-long: setup
	$(BIN)/python -m pytest -m long

test-kubernetes: setup
	scripts/get-kubernetes
	$(PYTEST) --numprocesses 2 -m kubernetes tests/kubernetes

test-browser: setup
	$(BIN)/python -m pytest -m browser tests/operating

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

chaos: setup
	$(BIN)/python -m tests.chaos --seed $(SEED) --duration $(DURATION) $(if $(FAULTS),--faults $(FAULTS))

bench: setup
	$(BIN)/pip install --quiet --editable ".[bench]"
	scripts/get-ft-launcher "$(TORCH)"
	$(BIN)/python -m benchmarks $(TABLES)

setup: .venv/compiled
	@scripts/get-etcd

# pip would compile every module, and most are never imported.
.venv/compiled: .venv/installed
	-$(BIN)/python -c "import elastic_agent.launch, kubernetes, lightning, transformers.trainer"
	touch $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile "$(TORCH)"
	$(INSTALL) --editable ".[dev]"
	touch $@
