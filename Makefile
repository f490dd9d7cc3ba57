# Every target sets up what it needs in .venv, so each works as the first command in a fresh clone.
PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
COMPILE := $(UV) pip compile --quiet --universal --python-version 3.11 --no-annotate --custom-compile-command "make lock"
CLIENTS_LOCK := tests/image/requirements-clients.txt
PEERS_LOCK := benchmarks/speed/requirements-peers.txt

# uv installs no bytecode. If Python may not cache any, each of the tests' processes compiles torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo test lint benchmark gpu image lock

help:  ## list the targets
	@sed -n -E 's/^([a-z]+):.*## (.*)/make \1: \2/p' Makefile

demo: .venv/core.installed  ## train a small model on real data; needs no Docker, GPU or account
	$(BIN)/python examples/demo.py

test: .venv/dev.installed .venv/clients/installed  ## run every test; those of the image skip without a Docker engine
	$(BIN)/pytest -n 2 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: .venv/dev.installed  ## check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: .venv/dev.installed .venv/peers/installed  ## measure speed against other trainers; docs/speed.md has the options
	$(BIN)/python benchmarks/speed $(ARGS)

gpu:  ## test and measure on a real GPU, in eight minutes; docs/gpu.md has the options
	benchmarks/gpu.sh $(PYTHON) $(ARGS)

image:  ## build wellcar:latest; docs/image.md has the options
	container/build.sh $(ARGS)

# The image's lock is cut from the development lock, so the tests run on the versions that ship.
lock: | $(UV)  ## bring the locks in line with pyproject.toml; ARGS=--upgrade moves to newer versions
	$(COMPILE) pyproject.toml --extra all --extra submit --group dev --output-file requirements-dev.txt $(ARGS)
	$(COMPILE) pyproject.toml --extra all --constraints requirements-dev.txt --output-file requirements.txt
	printf 'awscli\nsagemaker-train\n' | $(COMPILE) - --output-file $(CLIENTS_LOCK) $(ARGS)
	printf 'accelerate\nlightning\nmlflow-skinny\npytorch-ignite\ntransformers\n' | \
		$(COMPILE) - --constraints requirements-dev.txt --output-file $(PEERS_LOCK) $(ARGS)

$(UV):
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "wellcar needs Python 3.11 or newer. Name one: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt uv

.venv/core.installed: pyproject.toml requirements-dev.txt | $(UV)
	$(UV) pip install --python $(BIN)/python --constraints requirements-dev.txt --editable . scikit-learn
	@touch $@

.venv/dev.installed: pyproject.toml requirements-dev.txt | $(UV)
	$(UV) pip install --python $(BIN)/python --requirements requirements-dev.txt --editable .
	@touch $@

# Clients that the image tests drive and that cannot share our environment: SageMaker's SDK v3 and the AWS CLI.
.venv/clients/installed: $(CLIENTS_LOCK)
# The trainers that wellcar is measured against, on the same torch.
.venv/peers/installed: $(PEERS_LOCK)
.venv/clients/installed .venv/peers/installed: | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(UV) pip install --quiet --python $(@D)/bin/python --requirements $^
	@touch $@
