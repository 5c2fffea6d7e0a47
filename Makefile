# Every target sets up what it needs in .venv. It takes Python 3.11 or newer and a C++20 compiler.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPP := $(shell find conformal_torch tests -name '*.h' -o -name '*.cpp')
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(filter conformal_torch/%,$(CPP))

PYTEST := -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder

.PHONY: demo test test-lowest lint format clang

demo: $(VENV)/.train
	$(BIN)/python -m train.demo

test:
	$(MAKE) --jobs=2 lint clang
	$(BIN)/python $(PYTEST)

# The tests on the lowest versions that pyproject.toml admits, in an environment of their own.
LOWEST := build/lowest
test-lowest: clang
	$(PYTHON) -m venv $(LOWEST)
	$(LOWEST)/bin/python .ci/lowest_versions.py > $(LOWEST)/constraints.txt
	$(LOWEST)/bin/python -m pip install --constraint $(LOWEST)/constraints.txt --editable '.[dev]'
	$(LOWEST)/bin/python $(PYTEST)

clang:
	.ci/install-clang

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run -Werror $(CPP)
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Installs the extra that the target names, and compiles the C++ again when it changes.
$(VENV)/.train $(VENV)/.dev: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[$(subst .,,$(@F))]'
	touch $@
