# `make demo` and `make test` set up everything they need in .venv.
# On ROCm, install AMD's build of torch into $(PYTHON) first: .venv then uses it.
PYTHON ?= python3
# Tools run as modules: one that $(PYTHON) already has gets no script in .venv.
BIN := .venv/bin
export JITGEMM_CACHE_DIR ?= $(CURDIR)/.cache/kernels

.PHONY: setup demo test test-all test-compilers test-engines memcheck lint

setup: .venv/ready

.venv/ready: pyproject.toml scripts/setup scripts/install-hipcc
	scripts/setup '$(PYTHON)'
	touch $@

demo: setup
	$(BIN)/python examples/quickstart.py

test: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8

test-all: setup
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -m 'exhaustive or not exhaustive'

# Needs micromamba for clang 20. CLANG selects versions, as in `make test-compilers CLANG="22 23"`.
test-compilers: setup
	$(BIN)/pip install --quiet --ignore-installed patchelf
	PATH="$$PWD/$(BIN):$$PATH" $(BIN)/python scripts/check_compilers.py .cache/compilers $(CLANG)

# vLLM needs Python 3.14 and SGLang 3.13. ENGINES selects among them, as in `make test-engines ENGINES=vllm`.
ENGINES ?= vllm sglang
test-engines: setup
	$(BIN)/pip install --quiet --ignore-installed uv
	PATH="$$PWD/$(BIN):$$PATH" scripts/test-engines .cache/engines $(ENGINES)

# On an NVIDIA GPU. Without the caching allocator, each tensor is an allocation of its own, with its own bounds.
# cuda-bindings probes for newer driver functions as it starts, which would count as API errors.
# The sanitizer keeps device memory for each launch until it synchronizes, and some tests queue hundreds.
# With device backtraces only, it need not walk the host's stack at each launch.
# Python may take longer to reach CUDA than the sanitizer waits by default, and the run then hangs.
memcheck: setup
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --report-api-errors no --error-exitcode 1 \
	  --force-synchronization-limit 8 --show-backtrace device --target-processes application-only --launch-timeout 600 \
	  --kernel-name 'regex=^(gemm_row|gemm_block|quantize|moe|copy)_' $(BIN)/python -m pytest -m gpu

lint: setup
	$(BIN)/python -m ruff check .
	$(BIN)/python -m ruff format --check .
	$(BIN)/python -m mypy
	$(BIN)/lint-imports
