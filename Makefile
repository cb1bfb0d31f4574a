# Each target does its own set-up, in .venv and .tools.

PYTHON ?= $(shell sh scripts/find-python.sh)
VENV := .venv
BIN := $(VENV)/bin

.PHONY: help demo quick test mlx ollama vllm recipes sglang kit compose bench mutate lint format settings engines wheel clean

help:
	@echo "make demo     watch Milepost route simulated agents  (ARGS=--keep leaves it serving)"
	@echo "make quick    lint, and run the tests that need no engine, browser or client"
	@echo "make test     run all the tests                      (ARGS='-k retention' picks some)"
	@echo "make bench    measure, and rewrite docs/performance.md (ARGS=overhead picks a section)"
	@echo "make mlx      test the conversations that are saved on the real mlx-lm"
	@echo "make ollama   test the conversations that are saved behind a stand-in for Ollama"
	@echo "make vllm     install vLLM (3 GB), test on it, and rewrite its tables in docs/performance.md"
	@echo "make sglang   install SGLang (3 GB), test on it, and rewrite its tables"
	@echo "make kit      install Helm, Kubernetes and promtool (1 GB), and test the chart, alerts and spans"
	@echo "make compose  install podman (400 MB), and run the Compose files under it; needs root"
	@echo "make recipes  install five coding agents, and test their recipes in docs/clients.md"
	@echo "make mutate   list the changes to core/, scheduler/ and store/ that no quick test notices"
	@echo "make lint     check style, types and imports"
	@echo "make format   fix what can be fixed of the style"
	@echo "make settings rewrite the tables of settings in docs/"
	@echo "make engines  build and install the servers that tests run"
	@echo "make wheel    build dist/milepost-*.whl"
	@echo "make clean    remove the environment, the tools and the builds"

demo: $(VENV)/.runtime
	@$(BIN)/milepost demo $(ARGS)

quick: lint
	$(BIN)/pytest --numprocesses 2 -m 'not real' $(ARGS)

# These tests often wait for a server, so it takes three of them to keep two cores busy.
test: $(VENV)/.dev engines
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

bench: $(VENV)/.dev engines
	$(BIN)/python -m benchmarks.everything $(ARGS)

mlx: $(VENV)/.dev engines
	$(BIN)/pytest tests/mlx

ollama: $(VENV)/.dev engines
	$(BIN)/pytest tests/engines/ollama tests/ollama

vllm: $(VENV)/.dev
	@sh scripts/install-vllm.sh $(BIN)/python
	$(BIN)/pytest tests/vllm
	$(BIN)/python -m benchmarks.everything vllm-fitting vllm-overloaded

sglang: $(VENV)/.dev engines
	@sh scripts/install-sglang.sh $(BIN)/python
	$(BIN)/pytest tests/sglang
	$(BIN)/python -m benchmarks.everything sglang-fitting sglang-overloaded

kit: $(VENV)/.dev engines
	@sh scripts/install-kit-tools.sh
	$(BIN)/pytest tests/kit

compose: $(VENV)/.dev engines
	@sh scripts/install-compose-tools.sh
	@sh scripts/test-compose.sh $(BIN)/python $(ARGS)

recipes: $(VENV)/.dev engines
	$(BIN)/pytest tests/recipes $(ARGS)

mutate: $(VENV)/.dev
	$(BIN)/pip install --quiet 'mutmut>=3.10,<4'
	@sh scripts/mutate.sh $(abspath $(BIN))/mutmut

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

settings: $(VENV)/.dev
	$(BIN)/python scripts/write-settings-pages.py

engines: | $(BIN)/pip
	@sh scripts/install-engines.sh

wheel: $(VENV)/.dev
	$(BIN)/python -m build --wheel

clean:
	rm -rf $(VENV) .tools dist

# pip is the last thing that `venv` writes, so a half-made environment is made again.
$(BIN)/pip:
	@test -n "$(PYTHON)" || { echo "Milepost needs Python 3.11 or newer. Name yours with PYTHON=/path/to/python." >&2; exit 1; }
	"$(PYTHON)" -m venv --clear $(VENV)

$(VENV)/.runtime: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.runtime
