PYTHON ?= python3
BIN := .venv/bin
CXX_SOURCES = $(shell find cpp examples kernels tests -name '*.cu' -o -name '*.cuh' -o -name '*.[ch]pp')

VLLM ?= 0.36.0

.PHONY: tune test test-vllm lint format docs

# For example: make tune ARGS="models --budget 5m"
tune: .venv/installed
	$(BIN)/attntune tune $(ARGS)

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)

# For another release: make test-vllm VLLM=0.26.0
test-vllm: .venv/installed-dev .venv/vllm-$(VLLM)/installed
	PYTHONPATH=.venv/vllm-$(VLLM) $(BIN)/pytest tests/vllm $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: .venv/installed-dev
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_SOURCES)

# Writes docs/reference/ from the code, and the measured figures from results/reference/.
docs: .venv/installed-dev
	$(BIN)/python -m tools.write_reference
	$(BIN)/python benchmarks/write_docs.py

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "attntune needs Python 3.11 or newer. Name one with PYTHON=.")'
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

# A PyTorch that is already in .venv stays. Otherwise, the tests get the release that CI runs.
.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip show --quiet torch 2>/dev/null || $(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable '.[dev]'
	$(BIN)/pip install --quiet --no-deps timm  # its torchvision would replace that PyTorch
	@touch $@ .venv/installed

# Apart from the other packages and without its dependencies, which pin a CUDA build of PyTorch.
.venv/vllm-%/installed: tests/vllm/requirements.txt | $(BIN)/pip
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(@D) vllm==$* --requirement $<
	@touch $@
