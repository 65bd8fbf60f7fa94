# Each target sets up .venv first, with the gpu extra where there is a GPU.
PYTHON ?= python3
VENV ?= .venv
comma := ,
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -q '^GPU' && echo gpu)
WITH_GPU := $(if $(GPU),$(comma)gpu)

.PHONY: demo test lint

demo: $(VENV)/demo$(GPU).installed
	$(VENV)/bin/distrag demo $(FILES)

test: $(VENV)/test$(GPU).installed
	$(VENV)/bin/pytest -n auto $(if $(GPU),--device gpu) $(ARGS)

lint: $(VENV)/lint.installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

$(VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; newest = 12 if "$(GPU)" else 99; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, newest))' \
		|| { echo "distrag needs Python 3.11 or newer, and with a GPU 3.11 or 3.12; try: make PYTHON=python3.12 $(MAKECMDGOALS)"; exit 1; }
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
