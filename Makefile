PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
ARGS ?=

BIN := .venv/bin
NATIVE := $(wildcard kernels/cpu/native/*)
BUILD_INPUTS := pyproject.toml kernels/cpu/CMakeLists.txt $(NATIVE)
FORMATTED := $(NATIVE) loadtest/machine.cpp tests/kernels/emulated/immintrin.h
CMAKE = PATH="$(CURDIR)/$(BIN):$$PATH" cmake
CONFIGURE = $(CMAKE) -S kernels/cpu -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
	-DPython_EXECUTABLE="$(CURDIR)/$(BIN)/python" \
	-Dnanobind_DIR="$$($(BIN)/python -m nanobind --cmake_dir)"

export HF_HUB_DISABLE_TELEMETRY = 1

.PHONY: serve jaeger check format bench bench-packages bench-ranks soak loadtest overhead speculation gpu-check
.PHONY: test test-install test-clients test-fuzz test-jaeger test-page test-avx512 test-triton
.PHONY: test-granite test-packages test-ranks test-cluster bench-cluster bench-growth chart

serve: .venv/installed
	$(BIN)/tailrace serve "$(MODEL)" $(ARGS)

jaeger:
	tools/jaeger/run

test: .venv/installed
	$(BIN)/pytest $(ARGS)

# Builds a wheel and clones the repository, and serves from each outside the checkout.
test-install: .venv/installed
	$(BIN)/pytest -m install $(ARGS)

# LangChain, guidellm, lm-eval and nginx against a real server.
test-clients: .venv/installed
	tests/clients/install
	$(BIN)/pytest tests/clients $(ARGS)

# Packing, the seal, and the commands around them.
test-packages: .venv/installed
	$(BIN)/pytest tests/packages $(ARGS)

# Several ranks, as threads and as processes. Two hosts need root and iproute2.
test-ranks: .venv/installed
	$(BIN)/pytest tests/ranks $(ARGS)

# Prefill workers, decode workers and routers, as processes, with both transceivers.
test-cluster: .venv/installed
	$(BIN)/pytest tests/cluster $(ARGS)

# A real mixture of experts. Downloads 2.7 GB.
test-granite: .venv/installed
	$(BIN)/pytest tests/granite $(ARGS)

# Requests made up from the OpenAPI document.
test-fuzz: .venv/installed
	$(BIN)/pytest tests/fuzz $(ARGS)

test-jaeger: .venv/installed
	tools/jaeger/install
	$(BIN)/pytest tests/jaeger $(ARGS)

# Needs chromium on the PATH.
test-page: .venv/installed
	$(BIN)/pytest tests/page $(ARGS)

# For hosts without AVX-512 VNNI: that set's own source, over emulated instructions.
test-avx512: .venv/installed
	$(CONFIGURE) -B build/emulated -DCMAKE_CXX_FLAGS="-I'$(CURDIR)/tests/kernels/emulated' -Wno-psabi" \
		-DTAILRACE_AVX512_FLAGS=
	$(CMAKE) --build build/emulated --target _avx512
	$(BIN)/pytest tests/kernels tests/engine --emulated-avx512=build/emulated -k 'avx512 and not avx512bw' $(ARGS)

# The GPU path without a GPU: interpreted, and compiled for real chips.
test-triton: .venv/installed
	$(BIN)/pytest tests/gpu $(ARGS)

# Uses the host's own packages, and neither installs nor builds anything.
gpu-check: export TRITON_INTERPRET = 0
gpu-check: export HF_HUB_OFFLINE = 1
gpu-check: GPU_PYTHON = $(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON))
gpu-check:
	$(GPU_PYTHON) -c 'from tailrace.kernels.gpu.cuda import CudaDevice; print(CudaDevice().name)'
	$(GPU_PYTHON) -m pytest tests/gpu -q -n 4 --dist worksteal -o filterwarnings= $(ARGS); \
		tests=$$?; $(GPU_PYTHON) -m tests.gpu.benchmark && exit $$tests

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

bench-growth: .venv/installed
	$(BIN)/python -m loadtest.growth --model "$(MODEL)" $(ARGS)

bench-packages: .venv/installed
	$(BIN)/python -m loadtest.packages $(ARGS)

bench-ranks: .venv/installed
	$(BIN)/python -m loadtest.ranks --model "$(MODEL)" $(ARGS)

bench-cluster: .venv/installed
	$(BIN)/python -m loadtest.cluster --model "$(MODEL)" $(ARGS)

soak: .venv/installed
	$(BIN)/python -m loadtest.gaps --model "$(MODEL)"
	$(BIN)/python -m loadtest.soak --model "$(MODEL)" $(ARGS)

loadtest: .venv/installed
	$(BIN)/python -m loadtest.scenarios --model "$(MODEL)" $(ARGS)

overhead: .venv/installed
	$(BIN)/python -m loadtest.overhead --model "$(MODEL)"

speculation: .venv/installed
	$(BIN)/python -m loadtest.speculation $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# A torch that is already in the environment, such as a CPU build, is kept.
.venv/installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@
