# Each target sets up .venv first, with the gpu extra where there is a GPU.
PYTHON ?= python3
VENV ?= .venv
comma := ,
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu)
WITH_GPU := $(if $(GPU),$(comma)gpu)
TOOLS := $(abspath $(VENV))/tools
LOCK := $(VENV)/bin/uv pip compile pyproject.toml --quiet --upgrade --no-annotate --custom-compile-command 'make lock' \
	--python $(VENV)/bin/python --python-version 3.11 --universal --extra slurm --extra kubernetes --extra udf \
	--extra xrootd --extra ml
CURRENT := --overrides requirements/current-dask.overrides --no-emit-package dask-awkward \
	--no-emit-package dask-histogram

.PHONY: demo test test-current-dask test-deploy lint lock

demo: $(VENV)/demo$(GPU).installed
	$(VENV)/bin/distrag demo $(FILES)

test: $(VENV)/test$(GPU).installed
	$(VENV)/bin/pytest -n auto $(if $(GPU),--device gpu) $(ARGS)

# `run`, `Runner` and the clusters on the newest Dask, with no dask-awkward.
test-current-dask: $(VENV)/current-dask.installed
	$(VENV)/current-dask/bin/pytest -n 2 --dist loadfile $(if $(GPU),--device gpu) \
		tests/engine/jobs tests/scheduler/jobs/test_on_workers.py tests/test_without_dask_awkward.py $(ARGS)

# These start a real SLURM and a real Kubernetes API server on loopback, side by side.
test-deploy: $(VENV)/deploy.installed
	tests/deploy/install.sh $(TOOLS)/kubernetes
	PATH="$(TOOLS)/kubernetes/bin:$$PATH" PYTHONPATH="$(TOOLS)/dask-cuda" \
		$(VENV)/bin/pytest -n 2 --dist loadfile tests/deploy $(ARGS)

# The versions that the images hold, whose GPU set exists only up to Python 3.12, and those with the newest Dask.
lock: $(VENV)/lock.installed
	$(LOCK) --output-file requirements/cpu.txt
	$(LOCK) --output-file requirements/gpu.txt --extra gpu --extra nvcomp
	$(LOCK) $(CURRENT) --output-file requirements/current-dask.txt
	$(LOCK) $(CURRENT) --output-file requirements/current-dask-gpu.txt --extra gpu --extra nvcomp

lint: $(VENV)/lint.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; newest = 12 if "$(GPU)" else 13; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, newest))' \
		|| { echo "distrag needs Python 3.11 to 3.13, and with a GPU 3.11 or 3.12; try: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo$(GPU).installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.$(if $(GPU),[gpu])'
	@touch $@

$(VENV)/test$(GPU).installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[test$(WITH_GPU)]'
	@touch $@

$(VENV)/lint.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[lint]'
	@touch $@

# dask-cuda's own worker runs in these tests, without its pins: they would change the versions that the others test.
$(VENV)/deploy.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[test,slurm,kubernetes,xrootd]'
	$(VENV)/bin/pip install --quiet --upgrade --no-deps --target $(TOOLS)/dask-cuda 'dask-cuda>=25.4,<25.6'
	@touch $@

$(VENV)/current-dask.installed: requirements/current-dask$(if $(GPU),-gpu).txt $(VENV)/lock.installed
	$(PYTHON) -m venv --clear --without-pip $(VENV)/current-dask
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/current-dask --requirements $< \
		'coffea>=2026.9,<2027' pytest pytest-timeout pytest-xdist
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/current-dask --no-deps --editable .
	@touch $@

$(VENV)/lock.installed: | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet uv
	@touch $@
