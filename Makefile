PYTHON ?= python3
VENV ?= .venv

.PHONY: test emulate clients bench lint

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n logical --maxprocesses 4 --dist loadgroup $(ARGS)

# The same tests on kernels compiled for an H100, with no GPU. It needs gcc: see tests/ptxrun/README.md.
emulate:
	CUDA_VISIBLE_DEVICES= CROSSENT_BACKEND=triton $(MAKE) test

# Other projects' trainers, unmodified, each in an environment with the versions that it pins. It downloads several GB.
CLIENT_PYTHON ?= 3.12
CLIENT_llamafactory = llamafactory==0.9.5
CLIENT_swift = ms-swift==4.6.0 "torch<2.15"  # it calls torch.jit.script, which torch 2.16 lacks
CLIENT_lm-eval = "lm-eval[hf]==0.4.13"
CLIENT_litgpt = litgpt==0.5.13
CLIENT_axolotl = axolotl==0.21.0
CLIENT_megatron = megatron-core==0.21.0
# Only what its models and its loss import. torchtitan itself is installed alone, without its other pins.
CLIENT_torchtitan = spmd_types==0.3.1 torch_remat attn-gym einops
ALONE_torchtitan = torchtitan==0.5.0
CLIENT_verl = verl==0.10.0
CLIENTS = llamafactory swift lm-eval litgpt axolotl megatron torchtitan verl

clients: $(CLIENTS:%=.venv-clients/%/.installed)
	$(VENV)/bin/python -m pytest tests/clients/check_clients.py $(ARGS)

.venv-clients/%/.installed: | $(VENV)/.dev
	$(VENV)/bin/uv venv --allow-existing --python $(CLIENT_PYTHON) $(@D)
	$(VENV)/bin/uv pip install --python $(@D) $(CLIENT_$*) -e .
	$(if $(ALONE_$*),$(VENV)/bin/uv pip install --python $(@D) --no-deps $(ALONE_$*))
	touch $@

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
