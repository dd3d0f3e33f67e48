PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --editable
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder -rfEs
LATEST := .venv-latest
# The first Python of 3.12 or newer that runs: on PATH, or else one of pyenv's.
LATEST_PYTHON ?= $(shell for python in python3 python3.14 python3.13 python3.12 \
	$${PYENV_ROOT:-$$HOME/.pyenv}/versions/3.1[2-4]*/bin/python; do \
	$$python -c 'import sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null \
	&& echo $$python && break; done)
LATEST_EXTRA := $(if $(filter Linux,$(shell uname -s)),[cuda13])
LATEST_TESTS := tests/test_gpu_compile.py tests/store/test_model_formats.py \
	tests/models/test_attention.py \
	tests/runtime/test_devices.py tests/runtime/test_trace_cache.py \
	tests/training/test_training.py::test_train_writes_metrics_results_and_checkpoints \
	tests/training/test_step.py::test_step_on_four_devices_matches_one_device

# pip is told not to compile all that it installs, so Python must cache what it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-fast lint pytest test-latest has-latest-python bench gpu-compile

demo: .venv/.installed
	$(BIN)/python -m point_jax.train --config=configs/demo.py

test: lint pytest

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/shellcheck launch/*.sh launch/*.sbatch .ci/run

pytest: .venv/.installed-dev
	$(PYTEST)

test-fast: .venv/.installed-dev
	$(PYTEST) -m "not slow"

# A short subset on the newest JAX, which needs a newer Python than the oldest that is supported.
test-latest: $(LATEST)/.installed
	$(LATEST)/bin/pytest -rfEs -o cache_dir=$(LATEST)/pytest_cache $(LATEST_TESTS)

gpu-compile: $(LATEST)/.installed
	$(LATEST)/bin/python -m benchmarks.gpu_compile $(FLAGS)

bench: .venv/.installed-dev
	$(BIN)/python -m benchmarks.run $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	@echo "Installing point_jax into .venv, which takes a minute."
	$(INSTALL) .
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	@echo "Installing point_jax and the test tools into .venv, which takes a few minutes."
	$(INSTALL) ".[dev]"
	@touch $@ .venv/.installed

has-latest-python:
	@test -n "$(LATEST_PYTHON)" || { echo "No Python 3.12 or newer was found; set LATEST_PYTHON."; false; }

$(LATEST)/.installed: pyproject.toml | has-latest-python
	@echo "Installing point_jax and the newest JAX into $(LATEST), which takes a few minutes."
	$(LATEST_PYTHON) -m venv $(LATEST)
	$(LATEST)/bin/python -m pip install --quiet --no-compile --editable ".$(LATEST_EXTRA)" beartype pytest pytest-timeout
	@touch $@
