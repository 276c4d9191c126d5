# PYTHON makes the environment. CONSTRAINTS= (empty) lifts the torch pin.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?= constraints.txt
ARGS ?=
WORKERS ?= 2
WHEELS ?= wheels

BIN := $(VENV)/bin
PIP_INSTALL := -m pip install --quiet $(if $(CONSTRAINTS),--constraint $(CONSTRAINTS))

.PHONY: train test test-slow test-launch test-megablocks test-triton test-pretend test-slurm test-s3 test-browser test-docs bench gpu-check gpu-wheels lint docs bytecode

train: $(VENV)/.installed
	$(BIN)/python train.py parallel=ep8_fsdp $(ARGS)

test: $(VENV)/.installed-test bytecode
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=worksteal -m "not slow" $(ARGS)

# The full matrices, and the commands from end to end.
test-slow: $(VENV)/.installed-test bytecode
	$(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=worksteal -m slow $(ARGS)

# Signals, kills, hangs, and the speed of the planner and of start-up. They are timed, so they have the machine to themselves.
test-launch: $(VENV)/.installed-test bytecode
	$(BIN)/python -m pytest $(wildcard tests/launch/test_*.py) $(ARGS)

# MegaBlocks' own code on the CPU: Triton's interpreter, and stand-ins for its CUDA extension.
test-megablocks: $(VENV)/.installed-test $(VENV)/megablocks bytecode
	TRITON_INTERPRET=1 PYTHONPATH=$(abspath $(VENV)/megablocks):$(CURDIR)/tests/megablocks/stand_ins \
		$(BIN)/python -m pytest tests/megablocks/test_megablocks.py $(ARGS)

# Our Triton kernels: under the interpreter beside their references, and compiled for three GPUs.
test-triton: $(VENV)/.installed-test $(VENV)/fla bytecode
	TRITON_INTERPRET=1 PYTHONPATH=$(abspath $(VENV)/fla) $(BIN)/python -m pytest --numprocesses=$(WORKERS) --dist=worksteal \
		$(wildcard tests/triton/test_*.py) $(ARGS)

# The CUDA path, on pretended GPUs. It needs g++ and a CPU build of torch.
test-pretend: $(VENV)/.installed-test bytecode
	$(BIN)/python -m tests.pretend --gpus 8 -m pytest $(wildcard tests/pretend/test_*.py) \
		--numprocesses=$(WORKERS) --dist=loadfile $(ARGS)

# Starts a real two-node cluster on this machine: Debian's slurmctld, slurmd, slurm-client and munge.
test-slurm: $(VENV)/.installed-test bytecode
	$(BIN)/python -m pytest tests/slurm/test_jobs.py tests/slurm/test_prepare.py tests/slurm/test_requeue.py $(ARGS)

# Starts a real S3 server on loopback: SeaweedFS, from conda-forge unless `weed` is on the path.
test-s3: $(VENV)/.installed-test $(if $(shell command -v weed),,$(VENV)/seaweedfs) bytecode
	PATH="$$PATH:$(abspath $(VENV))/seaweedfs/bin" $(BIN)/python -m pytest $(wildcard tests/s3/test_*.py) \
		--numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

# The report, in the chromium that is on the path.
test-browser: $(VENV)/.installed-test
	$(BIN)/python -m pytest tests/browser/test_report.py $(ARGS)

# The commands of the README and the manual, with fewer steps.
test-docs: $(VENV)/.installed-test bytecode
	$(BIN)/python -m pytest tests/docs/test_commands.py --numprocesses=$(WORKERS) --dist=worksteal $(ARGS)

bench: $(VENV)/.installed-test
	$(BIN)/python -m benchmarks.throughput $(ARGS)

# It installs nothing. It takes the environment if one was made, and else PYTHON as it is.
CHECK_PYTHON = $(if $(and $(filter file,$(origin PYTHON)),$(wildcard $(VENV)/.installed)),$(BIN)/python,$(PYTHON))
gpu-check:
	@$(CHECK_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "meshmoe needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(CHECK_PYTHON) -m benchmarks.gpu_check $(if $(or $(wildcard $(WHEELS)),$(filter-out file,$(origin WHEELS))),--wheels "$(WHEELS)") $(ARGS)

# For a machine with no package index. Run it with that machine's version of Python.
gpu-wheels:
	$(PYTHON) -m pip wheel --quiet --wheel-dir "$(WHEELS)" $$($(PYTHON) -m benchmarks.gpu_check.packages)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.installed
	$(BIN)/python -m meshmoe.trainer.config.reference > docs/config.md

# With PYTHONDONTWRITEBYTECODE set, each process that a test starts would compile all this again.
bytecode: | $(BIN)/python
	@$(BIN)/python -m compileall -q benchmarks hydra_plugins launch meshmoe models tests trainer

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "meshmoe needs Python 3.11 or later: make PYTHON=python3.11 ...")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --editable .
	@touch $@

$(VENV)/.installed-%: pyproject.toml $(CONSTRAINTS) | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --editable '.[$*]'
	@touch $@ $(VENV)/.installed $(if $(filter dev,$*),$(VENV)/.installed-test)

$(VENV)/seaweedfs: | $(BIN)/python
	micromamba create --quiet --yes --prefix $(abspath $@) --channel conda-forge seaweedfs

# Only the Triton tests see flash-linear-attention: on pretended GPUs, `auto` would try it.
$(VENV)/fla: | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --no-deps --target $@ fla-core==0.6.2 einops

# Only its own tests see MegaBlocks. It pins an old torch, so it goes in without its dependencies.
# With no GPU in sight, its build leaves the extension out.
$(VENV)/megablocks: | $(VENV)/.installed-test
	$(BIN)/python $(PIP_INSTALL) --no-deps --upgrade --target $@-build wheel
	CUDA_VISIBLE_DEVICES= PYTHONPATH=$(abspath $@-build) $(BIN)/python $(PIP_INSTALL) --no-deps \
		--no-build-isolation --target $@ megablocks==0.10.0 stanford-stk==0.7.1
