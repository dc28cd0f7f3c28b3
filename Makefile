# Each target installs what it needs into .venv, and again only when pyproject.toml changes.

PYTHON ?= python3
BIN := .venv/bin
# The t stands for the free-threaded build.
PYTHONS := 3.12 3.13 3.14 3.14t
OTHERS := $(CURDIR)/.environments
CREATE := micromamba create --yes --quiet --override-channels --channel conda-forge --prefix
WITHOUT_PYTORCH := -m pytest -p without_pytorch -n 2 --dist worksteal

.PHONY: demo test test-pretrained test-pythons test-arm lint bench cuda
# Two installs into one environment would corrupt it.
.NOTPARALLEL:

demo: .venv/installed
	$(BIN)/hotloop demo

test: .venv/installed-test
	$(BIN)/python -m pytest -n 2 --dist worksteal

# Downloads the smallest of the published models, 90 MB.
test-pretrained: .venv/installed-test .venv/installed-pretrained
	$(BIN)/python -m pytest tests/examples/against_transformers.py -k minilm
	$(BIN)/python -m pytest tests/torch_programs/against_transformers.py -k 'llama or bert or trainer'

# Kernels don't depend on Python, so these runs share one cache of them.
test-pythons: $(PYTHONS:%=$(OTHERS)/python%/installed)
	kernels=$$(mktemp -d) && trap 'rm -r $$kernels' EXIT && \
	export HOTLOOP_TEST_CACHE_DIR=$${HOTLOOP_TEST_CACHE_DIR:-$$kernels} && \
	for version in $(PYTHONS); do $(OTHERS)/python$$version/bin/python $(WITHOUT_PYTORCH) || exit; done

# This build of QEMU also emulates the programs that the emulated one starts. The Neoverse N1 is Graviton 2's core.
# Tests of forks are left out, since QEMU itself can abort when the child of a threaded process starts a thread.
test-arm: export QEMU_EXECVE := $(OTHERS)/qemu/bin/qemu-execve-aarch64
test-arm: export QEMU_LD_PREFIX := $(OTHERS)/arm/aarch64-conda-linux-gnu/sysroot
test-arm: export QEMU_CPU ?= neoverse-n1
test-arm: export PYTHONPATH := $(CURDIR)/src
test-arm: $(OTHERS)/arm/installed
	$(QEMU_EXECVE) $(OTHERS)/arm/bin/python $(WITHOUT_PYTORCH) -k 'not opencl and not fork' \
		tests/arrays/test_primitives.py tests/arrays/test_matmul.py tests/arrays/test_thread_counts.py \
		tests/backends/cpu/test_pool.py tests/runtime/test_flight.py tests/test_workloads.py

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

bench: .venv/installed-peers
	$(BIN)/python -m benchmarks

# This one installs nothing: it uses $(PYTHON) as it is, which needs the extras cuda and test, with a CUDA build of PyTorch.
cuda: export PYTHONPATH := $(CURDIR)/src:$(PYTHONPATH)
cuda:
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -q -n auto --dist worksteal --device cuda -o python_files='test_*.py cuda_only.py'
	$(PYTHON) -m benchmarks --device cuda --contenders hotloop --rounds 1

# pip comes last in a new environment, so one that was left half made is made again.
$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --quiet --editable '.[$*]'
	@touch $@ .venv/installed

# Wheels only, since safetensors has free-threaded ones only in a prerelease, and its source needs Rust.
$(OTHERS)/python%/installed: pyproject.toml
	$(CREATE) $(@D) pip $(if $(filter %t,$*),python-freethreading=$(*:t=),python=$* python-gil)
	$(@D)/bin/python -m pip install --quiet --only-binary :all: --editable '.[test-without-torch]'
	@touch $@

$(OTHERS)/arm/installed: pyproject.toml | $(BIN)/pip
	$(CREATE) $(OTHERS)/qemu qemu-execve-aarch64
	$(CREATE) $(@D) --platform linux-aarch64 python=3.12 sysroot_linux-aarch64
	PYTHONPATH= $(BIN)/python -m pip install --quiet --target $(@D)/lib/python3.12/site-packages --upgrade --no-compile \
		--python-version 3.12 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 --only-binary :all: \
		. pytest pytest-xdist hypothesis
	@touch $@
