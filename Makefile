MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find native -name '*.h' -o -name '*.cpp')
CXX_SOURCES := $(NATIVE) $(wildcard tests/native/*)
# Writes the stubs below the folder given.
PROTOC = PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=$(1) --mypy_grpc_out=$(1) protos/expertmesh/v1/*.proto

# Builds a program of tests/native in build/$(1), with these compiler flags and CMake options.
NATIVE_TEST = PATH="$$PWD/$(BIN):$$PATH" sh -c 'cmake -S . -B build/$(1) -G Ninja --log-level=WARNING \
	-DEXPERTMESH_NATIVE_TESTS=ON -DCMAKE_CXX_FLAGS="$(3)" $(4) && cmake --build build/$(1) --target $(2)'
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

.PHONY: run test test-real test-sanitizers test-arm test-avx512 lint format protos install

run: install
	$(BIN)/expertmesh serve $(MODEL) $(ARGS)

test: lint
	$(BIN)/pytest

test-real: install
	$(BIN)/pytest -m real -s

test-sanitizers: SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all
test-sanitizers: .venv/tools
	$(call NATIVE_TEST,address,operators_test,-O1 $(SANITIZE))
	build/address/operators_test
	$(call NATIVE_TEST,thread,runtime_test,-O1 -g -fsanitize=thread)
	setarch --addr-no-randomize build/thread/runtime_test

# Needs aarch64-linux-gnu-g++ and qemu-aarch64.
test-arm: .venv/tools
	$(call NATIVE_TEST,arm,operators_test,-static,$(ARM) -DCMAKE_BUILD_TYPE=Release)
	qemu-aarch64 build/arm/operators_test neon neon_dot

# Needs SIMDe's headers.
test-avx512: .venv/tools
	$(call NATIVE_TEST,avx512,operators_test,-O1,-DEXPERTMESH_EMULATE_AVX512=ON)
	build/avx512/operators_test

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)
	$(BIN)/lint-imports
	rm -rf build/stubs && mkdir build/stubs && $(call PROTOC,build/stubs)
	diff --recursive --exclude='__*' build/stubs/expertmesh/v1 services/expertmesh/v1

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

protos: install
	$(call PROTOC,services)

install: .venv/installed

# The build tools live in .venv, so that a change to one native file recompiles that file alone.
.venv/tools: constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) scikit-build-core pybind11 cmake ninja
	touch $@

.venv/installed: .venv/tools pyproject.toml CMakeLists.txt $(NATIVE)
	@echo "Installing dependencies and compiling the kernels; the first time takes a few minutes."
	$(PIP) --no-build-isolation --config-settings=build-dir=build/cmake --editable '.[dev]'
	touch $@
