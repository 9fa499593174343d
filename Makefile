PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=
# Test processes: one for each logical core, up to 8. With 0, the tests run in pytest's own process.
WORKERS ?= logical
# `make serve TORCH=cpu` installs torch's CPU build and no CUDA library, and .venv remembers the
# choice. Tests, checks and benchmarks keep that torch, but add triton, cuda-bindings and nixl.
TORCH := $(or $(TORCH),$(if $(wildcard .venv/torch-cpu),cpu))
ifneq ($(filter-out cpu,$(TORCH)),)
$(error TORCH=$(TORCH) is not known: use TORCH=cpu for torch's CPU build, or leave it out)
endif

BIN := .venv/bin
NATIVE := $(wildcard kernels/cpu/native/*)
FORMATTED := $(NATIVE) loadtest/machine.cpp $(wildcard tests/kernels/emulated/*.h)
PIP := $(BIN)/python -m pip
REQUIREMENTS := $(BIN)/python tools/requirements.py
ENVIRONMENT := $(BIN)/python $(if $(TORCH),.venv/torch-cpu)
DIST := worksteal
PYTEST = $(BIN)/pytest -n $(WORKERS) --maxprocesses 8 --dist $(DIST)
AVX512_TESTS ?= tests/kernels tests/engine
AARCH64_TESTS ?= -p tests.aarch64.selection tests/kernels tests/engine/models/test_families.py \
	tests/engine/test_same_tokens.py tests/engine/test_kernel_sets.py
# The system's CMake comes first, as in pip's builds. Versions differ in the order of their compiler
# flags, which ccache takes for different builds.
CMAKE = PATH="$$PATH:$(CURDIR)/$(BIN)" cmake
CONFIGURE = $(CMAKE) -S kernels/cpu -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
	-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"

export HF_HUB_DISABLE_TELEMETRY = 1
# The tests start hundreds of processes, which would each compile the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve jaeger check format bench bench-packages bench-ranks soak loadtest overhead speculation
.PHONY: test test-all test-install test-clients test-fuzz test-jaeger test-page test-avx512 test-triton
.PHONY: test-granite test-packages test-ranks test-cluster bench-cluster bench-growth chart
.PHONY: bench-startup
.PHONY: bench-long-context bench-qsrt
.PHONY: test-oldest test-aarch64 test-llama-cpp test-embedders test-images test-agents
.PHONY: test-processes bench-front-end

serve: .venv/dependencies .venv/built
	$(BIN)/tailrace serve "$(MODEL)" $(ARGS)

jaeger:
	tools/jaeger/run

test: .venv/installed
	$(PYTEST) $(ARGS)

# The checks and every suite, one after another. .ci/run leaves out clients, granite, and most of
# the engine's tests over emulated AVX-512.
test-all: .venv/installed
	$(MAKE) --jobs=1 --keep-going check test test-install test-packages test-ranks test-cluster \
		test-fuzz test-page test-jaeger test-triton test-embedders test-images test-clients \
		test-agents test-processes test-granite test-oldest \
		$(if $(filter x86_64,$(shell uname -m)),test-avx512 test-aarch64) $(if $(LLAMA_CPP),test-llama-cpp)

# Builds a wheel and clones the repository, and serves from each outside the checkout.
test-install: .venv/installed
	$(PYTEST) tests/end_to_end/test_install.py -m install $(ARGS)

# LangChain, guidellm, lm-eval and nginx against a real server.
test-clients: .venv/installed
	tests/clients/install
	$(PYTEST) tests/clients $(ARGS)

# Agent libraries against a real server. They get an environment of their own, in build/agents.
test-agents: .venv/installed
	tests/clients/install agents
	$(BIN)/pytest tests/clients/test_agents.py $(ARGS)

# Packing, the seal, and the commands around them.
test-packages: .venv/installed
	$(PYTEST) tests/packages $(ARGS)

# Several ranks, as threads and as processes. Two hosts need root and iproute2.
test-ranks: .venv/installed
	$(PYTEST) tests/ranks $(ARGS)

# Prefill workers, decode workers and routers, as processes, with both transceivers. A file's
# tests share workers, which every pytest process that took one of those tests would start again.
test-cluster: DIST := loadfile
test-cluster: .venv/installed
	$(PYTEST) tests/cluster $(ARGS)

# The engine in a process of its own, with one front end and with several.
test-processes: DIST := loadfile
test-processes: .venv/installed
	$(PYTEST) tests/processes $(ARGS)

# A real mixture of experts. Downloads 2.7 GB. One process, since its oracle takes 6 GB of memory.
test-granite: .venv/installed
	$(BIN)/pytest tests/granite $(ARGS)

# Five published embedders and rerankers against sentence-transformers. Downloads 1.2 GB.
test-embedders: .venv/installed
	$(BIN)/pytest tests/embedders $(ARGS)

# SmolVLM against transformers. Downloads 0.5 GB.
test-images: .venv/installed
	$(BIN)/pytest tests/images $(ARGS)

# GGUF files of every family, made by the converter in a checkout of llama.cpp. One process, which
# converts them all at once.
test-llama-cpp: .venv/installed
	LLAMA_CPP="$(LLAMA_CPP)" $(BIN)/pytest tests/llama_cpp $(ARGS)

# Requests made up from the OpenAPI document.
test-fuzz: .venv/installed
	$(PYTEST) tests/fuzz $(ARGS)

# Only one test needs the web UI. Without it, that test is skipped, or fails in CI.
test-jaeger: .venv/installed
	tools/jaeger/install --with-ui || tools/jaeger/install
	$(PYTEST) tests/jaeger $(ARGS)

# Needs chromium on the PATH.
test-page: .venv/installed
	$(PYTEST) tests/page $(ARGS)

# The sets with VNNI, bfloat16 dot products and AMX: their own source, over emulated instructions.
test-avx512: .venv/installed
	$(CONFIGURE) -B build/emulated -DCMAKE_CXX_FLAGS="-I../../tests/kernels/emulated -Wno-psabi" \
		-DTAILRACE_EMULATED=ON
	$(CMAKE) --build build/emulated --target _avx512 _avxvnni
	$(PYTEST) $(AVX512_TESTS) --emulated=build/emulated \
		-k '(amx or avx512 or avxvnni) and not avx512bw' $(ARGS)

# The aarch64 sets, cross-compiled and run under qemu. Needs Debian, with g++-aarch64-linux-gnu and
# qemu-user.
test-aarch64: .venv/installed build/aarch64/python
	$(CONFIGURE) -B build/aarch64/kernels -DCMAKE_SYSTEM_NAME=Linux \
		-DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
		-DPython_EXECUTABLE="$(CURDIR)/build/aarch64/python" \
		-DPython_INCLUDE_DIR="$(CURDIR)/build/aarch64/include"
	$(CMAKE) --build build/aarch64/kernels
	$(PYTEST) -p tests.aarch64.emulator --aarch64=build/aarch64 tests/aarch64 $(AARCH64_TESTS) $(ARGS)

build/aarch64/python: tests/aarch64/install
	tests/aarch64/install build/aarch64

# The GPU path without a GPU: interpreted, and compiled for real chips.
test-triton: .venv/installed
	$(PYTEST) tests/gpu $(ARGS)

# A short pass on the lower bounds in pyproject.toml. As on a GPU host, no CPU kernel is built.
test-oldest: build/oldest/installed
	build/oldest/bin/python -m pytest -n $(WORKERS) --maxprocesses 8 --dist loadfile \
		-o filterwarnings= @tests/oldest.txt $(ARGS)

# These use the host's own packages, and neither install nor build anything. Each writes its output
# to build/gpu as it goes.
ON_GPU := gpu-check gpu-bench gpu-tune
.PHONY: $(ON_GPU) gpu-found
$(ON_GPU): export TRITON_INTERPRET = 0
$(ON_GPU): export HF_HUB_OFFLINE = 1
$(ON_GPU): export PYTHONUNBUFFERED = 1
$(ON_GPU): SHELL = bash
$(ON_GPU): .SHELLFLAGS = -o pipefail -c
$(ON_GPU): gpu-found
GPU_PYTHON = $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
GPU_PYTEST = $(GPU_PYTHON) -m pytest -v -o filterwarnings= --continue-on-collection-errors \
	-p tests.gpu.failures
# On this signal pytest still prints its summary.
interrupted_after = timeout --foreground --signal INT --kill-after 10 $(1)

gpu-found:
	$(GPU_PYTHON) -c 'from tailrace.kernels.gpu.cuda import CudaDevice; print(CudaDevice().name)'
	mkdir -p build/gpu

# Each variant of a kernel is compiled on the host, so it takes more workers than other targets.
# Without torch's caching allocator, the sanitizer knows where each tensor ends. Libraries probe the
# driver with calls that may fail, which are not our errors.
gpu-check:
	$(call interrupted_after,450) $(GPU_PYTEST) tests/gpu -n $(WORKERS) --maxprocesses 12 \
		--dist worksteal $(ARGS) 2>&1 | tee build/gpu/check.log
	if command -v compute-sanitizer; then PYTORCH_NO_CUDA_MEMORY_CACHING=1 \
		$(call interrupted_after,120) compute-sanitizer --error-exitcode 1 --report-api-errors no \
		$(GPU_PYTEST) tests/gpu/test_{parity,cutoff,experts}.py \
		-k 'floor or tall or (bfloat16 and (ragged or mixtures))' 2>&1 | tee build/gpu/sanitizer.log; fi

gpu-bench:
	$(GPU_PYTHON) -m tests.gpu.benchmark $(ARGS) 2>&1 | tee build/gpu/bench.log

gpu-tune:
	$(GPU_PYTHON) -m tests.gpu.tune $(ARGS) 2>&1 | tee build/gpu/tune.log

check: .venv/installed
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(FORMATTED)
	$(CONFIGURE) -B build/check -DCMAKE_CXX_FLAGS=-Werror
	$(CMAKE) --build build/check

format: .venv/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(FORMATTED)

bench: .venv/installed
	$(BIN)/python -m loadtest.compare --model "$(MODEL)" $(ARGS)

chart: .venv/installed
	$(BIN)/python -m loadtest.chart

bench-startup: .venv/installed
	$(BIN)/python -m loadtest.startup $(ARGS)

bench-growth: .venv/installed
	$(BIN)/python -m loadtest.growth --model "$(MODEL)" $(ARGS)

bench-long-context: .venv/installed
	$(BIN)/python -m loadtest.long_context $(ARGS)

bench-packages: .venv/installed
	$(BIN)/python -m loadtest.packages $(ARGS)

# Writes 13 GB of random weights to a temporary folder.
bench-qsrt: .venv/installed
	folder=$$(mktemp -d) && trap 'rm -r "$$folder"' EXIT && set -- "$$folder/qsrt" "$$folder/bf16" && \
		$(BIN)/python -m tests.support.fruit "$$@" && $(BIN)/python -m loadtest.qsrt "$$@" $(ARGS)

bench-ranks: .venv/installed
	$(BIN)/python -m loadtest.ranks --model "$(MODEL)" $(ARGS)

bench-front-end: .venv/installed
	$(BIN)/python -m tests.processes.benchmark $(ARGS)

bench-cluster: .venv/installed
	$(BIN)/python -m loadtest.cluster --model "$(MODEL)" $(ARGS)

soak: .venv/installed
	$(BIN)/python -m loadtest.soak --model "$(MODEL)" $(ARGS)

loadtest: .venv/installed
	$(BIN)/python -m loadtest.scenarios --model "$(MODEL)" $(ARGS)

overhead: .venv/installed
	$(BIN)/python -m loadtest.overhead --model "$(MODEL)"

speculation: .venv/installed
	$(BIN)/python -m loadtest.speculation $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/torch-cpu: | $(BIN)/python
	$(REQUIREMENTS) torch >.venv/torch.txt
	$(PIP) install --index-url https://download.pytorch.org/whl/cpu --requirement .venv/torch.txt
	touch $@

# What serving needs. Here and below, pip keeps a torch that is already in the environment.
.venv/dependencies: pyproject.toml | $(ENVIRONMENT)
	$(REQUIREMENTS) $(if $(TORCH),serve-cpu,serve) >$@.txt
	$(PIP) install $(if $(TORCH),--no-warn-conflicts) --requirement $@.txt
	touch $@

# The package itself, with its compiled kernels.
.venv/built: pyproject.toml kernels/cpu/CMakeLists.txt $(NATIVE) | $(BIN)/python
	$(PIP) install --no-deps --editable .
	touch $@

# What the tests and the benchmarks need, which includes what serving needs.
.venv/dev-dependencies: pyproject.toml | $(ENVIRONMENT)
	$(REQUIREMENTS) dev >$@.txt
	$(PIP) install --requirement $@.txt
	touch .venv/dependencies $@

.venv/installed: .venv/dev-dependencies .venv/built
	touch $@

# uv takes the lowest release of each requirement that the others allow, and that has a wheel.
build/oldest/installed: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/python -m pip install uv
	$(@D)/bin/uv pip install --python $(@D) --only-binary :all: --resolution lowest-direct \
		--requirement pyproject.toml
	$(@D)/bin/uv pip install --python $(@D) hypothesis jsonschema openai pytest \
		pytest-asyncio pytest-timeout pytest-xdist
	touch $@
