PYTHON ?= python3
VENV ?= .venv

.PHONY: test emulate bench lint

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n logical --maxprocesses 4 --dist loadgroup $(ARGS)

# The same tests on kernels compiled for an H100, with no GPU. It needs gcc: see tests/ptxrun/README.md.
emulate:
	CUDA_VISIBLE_DEVICES= CROSSENT_BACKEND=triton $(MAKE) test

bench: $(VENV)/.bench
	$(VENV)/bin/python -m bench $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Installs one of the extras in pyproject.toml, and leaves a mark.
$(VENV)/.%: pyproject.toml
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install -e ".[$*]"
	touch $@
