# `make help` lists the targets. This file must work with GNU Make 3.81, which macOS ships.
PYTHON ?= $(shell cat .python-version)
VENV ?= .venv
BIN := $(VENV)/bin
RUN := $(BIN)/python -m hybrid_search.run
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4
EXTRAS := cluster,dashboard,envpool,onnx,slurm,tensorboard,video,dev
THIRD_PARTY := .venv-envs
TORCH ?= 2.13

# If uv is not on the PATH, it is installed in .uv.
SYSTEM_UV := $(shell command -v uv)
UV_DIRECTORY ?= .uv
UV := $(or $(SYSTEM_UV),$(UV_DIRECTORY)/bin/uv)

.PHONY: help run install install-core test lint docs settings-doc test-slow test-package test-docs \
	test-learning test-envs test-sweeps test-report test-cluster test-slurm test-cuda test-torch

INCLUDING_MAKEFILES = $(filter-out Makefile,$(MAKEFILE_LIST))
help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z%-]+:.*## / {printf "  %-20s %s\n", $$1, $$2}' $(or $(INCLUDING_MAKEFILES),Makefile)
	@$(if $(INCLUDING_MAKEFILES),,echo 'See also: make -f experiments/Makefile, make -f benchmarks/Makefile')

run: install-core ## Install the core packages, and train ES-PPO on CartPole.
	$(RUN) algo=es_ppo env=cartpole

install-core: $(VENV)/.core-installed ## Install the core packages in .venv. UV_TORCH_BACKEND=cpu omits CUDA.

install: $(VENV)/.installed ## Install every extra and the development tools in .venv.

# The tests start hundreds of processes, which must not each compile the source.
test: install ## Run the tests.
	$(BIN)/python -m compileall -q hybrid_search
	$(PYTEST) -m 'not slow'

lint: install ## Run Ruff, mypy and the import contracts.
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install ## Build the manual in build/docs. A broken link is an error.
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

settings-doc: install-core ## Regenerate docs/reference/settings.md.
	$(BIN)/hybrid-search settings > docs/reference/settings.md

test-slow: install ## Run the tests that are too long for `make test`.
	$(PYTEST) -m slow

test-package: install ## Install the last commit from a wheel and from a git URL, and use it.
	UV=$(abspath $(UV)) $(BIN)/pytest tests/long/check_package.py

test-docs: install ## Run the commands of the manual on small budgets.
	$(PYTEST) tests/long/check_docs.py

test-learning: install ## Check that every algorithm solves CartPole.
	$(BIN)/pytest tests/long/check_learning.py

test-envs: $(THIRD_PARTY)/.installed ## Train on other projects' envs and networks.
	$(THIRD_PARTY)/bin/pytest tests/long/check_envs.py tests/long/check_vector_envs.py \
		tests/long/check_strategies.py tests/long/check_function_policies.py \
		tests/long/check_cloning.py tests/long/check_sac.py

test-sweeps: install ## Corrupt the files of 40 sweeps, and resume them.
	CORRUPTED_SWEEPS=40 $(PYTEST) tests/sweep/results/test_recovery.py -k random

test-report: install ## Render a report in pdfLaTeX and Chromium.
	$(BIN)/pytest tests/long/check_report.py

test-cluster: install ## Train on a Dask cluster in network namespaces.
	$(BIN)/pytest tests/long/check_cluster.py

test-slurm: install ## Run sweeps on a local Slurm installation.
	$(BIN)/pytest tests/long/check_slurm.py

test-cuda: install ## Run the tests that need a GPU.
	$(BIN)/pytest -m cuda

test-torch: .venv-torch/bin/python ## Run the tests that depend on torch with release TORCH=2.13.
	$(UV) pip install --python .venv-torch -e '.[$(EXTRAS)]' 'torch==$(TORCH).*'
	.venv-torch/bin/pytest -n auto --maxprocesses 4 tests/learners tests/networks tests/es \
		tests/algorithms tests/analysis tests/rollouts tests/storage tests/training

$(UV_DIRECTORY)/bin/uv:
	python3 -m venv $(UV_DIRECTORY)
	$(UV_DIRECTORY)/bin/pip install --quiet uv

# --seed adds pip, with which a user can install an extra later.
.PRECIOUS: %/bin/python
%/bin/python: | $(UV)
	$(UV) venv --quiet --seed --allow-existing --python $(PYTHON) $*

$(VENV)/.core-installed: pyproject.toml constraints.txt | $(VENV)/bin/python $(UV)
	$(UV) pip install --python $(VENV) -c constraints.txt -e .
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/bin/python $(UV)
	$(UV) pip install --python $(VENV) -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@ $(VENV)/.core-installed

$(THIRD_PARTY)/.installed: pyproject.toml constraints.txt tests/long/envs.txt | $(THIRD_PARTY)/bin/python $(UV)
	$(UV) pip install --python $(THIRD_PARTY) -c constraints.txt -e '.[envpool,video,onnx,dev]' \
		-r tests/long/envs.txt
	touch $@
