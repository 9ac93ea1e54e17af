MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
ARGS ?=
PYTHON ?= python3

BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
NATIVE := $(shell find native -name '*.h' -o -name '*.cpp')
# Writes the stubs below the folder given.
PROTOC = PATH="$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=$(1) --mypy_grpc_out=$(1) protos/expertmesh/v1/*.proto

.PHONY: run test test-real lint format protos install

run: install
	$(BIN)/expertmesh serve $(MODEL) $(ARGS)

test: lint
	$(BIN)/pytest

test-real: install
	$(BIN)/pytest -m real -s

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)
	$(BIN)/lint-imports
	rm -rf build/stubs && mkdir build/stubs && $(call PROTOC,build/stubs)
	diff --recursive --exclude='__*' build/stubs/expertmesh/v1 services/expertmesh/v1

format: install
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(NATIVE)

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
