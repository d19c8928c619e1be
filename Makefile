PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python hack/install.py --no-compile -c constraints.txt
PROTOCOL := a5_operator/agent/*/protocol

# pip compiles nothing here, and without a cache every a5ctl that a test starts would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-local test-core test-integration test-sandbox test-slow test-nodes lint generate dist bench soak differential

demo: .venv/.sandbox
	@$(BIN)/a5ctl demo

# The sandbox and the integration tests often wait, so the three parts run side by side. The more a part depends on
# real time, the higher its priority.
test: .venv/.dev
	@$(MAKE) --no-print-directory --jobs=3 --keep-going --output-sync test-sandbox test-local

test-local: test-core test-integration

test-core: lint
	nice -n 19 $(BIN)/pytest tests/unit tests/controller -m 'not slow'

test-integration: .venv/.dev
	nice -n 10 $(BIN)/pytest tests/integration -m 'not slow'

test-sandbox: .venv/.dev
	$(BIN)/pytest --ignore=tests/unit --ignore=tests/controller --ignore=tests/integration -m 'not slow' --durations=5

# The tests for which `make test` has no time.
test-slow: .venv/.dev
	$(BIN)/pytest -m slow

# The image and the chart on two real kubelets. Needs root; read docs/development/testing.md first.
test-nodes: .venv/.dev
	$(BIN)/python -m tests.nodes

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

# Rewrites the files that come from the models, the chart, the commands and the .proto files.
generate: .venv/.dev
	$(BIN)/python -m a5_operator.api.crds > charts/a5-operator/templates/crds.yaml
	$(BIN)/python hack/chart.py
	$(BIN)/python hack/reference.py
	cd operator && ../$(BIN)/python -m grpc_tools.protoc -I. \
		--python_out=. --pyi_out=. --grpc_python_out=. $(PROTOCOL)/*.proto

# All that a site without internet access needs, but a base image. For other Pythons: make dist PYTHONS="3.11 3.14"
dist: .venv/.dev
	@rm -rf dist
	@$(BIN)/python hack/dist.py dist $(PYTHONS:%=--python=%)

bench: .venv/.dev
	$(BIN)/python benchmarks/ranktable.py
	$(BIN)/python -m benchmarks.cluster
	$(BIN)/python benchmarks/planning_speed.py
	$(BIN)/python benchmarks/placement.py
	$(BIN)/python -m benchmarks.preemption
	$(BIN)/python benchmarks/repair.py
	$(BIN)/python -m benchmarks.in_place
	$(BIN)/python benchmarks/diagnose.py
	$(BIN)/python benchmarks/netfault.py
	$(BIN)/python -m benchmarks.agent
	$(BIN)/python -m benchmarks.agent_dra

# make soak SEED=2 FAULTS=200 WITHOUT=hold
soak: .venv/.sandbox
	$(BIN)/python -m tests.soak $(SEED:%=--seed=%) $(FAULTS:%=--faults=%) $(WITHOUT:%=--without=%)

# make differential SEEDS=1000, or SEEDS=17,40-49
differential: .venv/.dev
	A5_SEEDS=$(or $(SEEDS),300) $(BIN)/pytest --capture=no tests/cluster/test_differential.py

# The pip that comes with Python 3.11 takes twice as long to install the rest.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: pass PYTHON=python3.11")'
	@echo "Creating .venv and updating its pip" >&2
	@$(PYTHON) -m venv .venv
	@$(INSTALL) pip

.venv/.sandbox: pyproject.toml constraints.txt | $(BIN)/pip
	@$(INSTALL) -e '.[sandbox]'
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	@$(INSTALL) -e '.[sandbox,dev]'
	@touch $@ .venv/.sandbox
