PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
WIRE := plugin/cnpg_nstance/wire
# Scenarios mostly wait, each worker on a sandbox of its own, so more workers than cores pay off.
WORKERS ?= 5

.PHONY: help install demo test chaos bench lint format stubs check

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  %-10s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(READY) ## Create .venv with the plugin, the sandbox and the development tools

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[sandbox,dev]'
	@touch $@

demo: $(READY) ## Take a Cluster through its whole life in the sandbox
	$(BIN)/cnpg-nstance demo

test: $(READY) ## Run the tests (ARGS goes to pytest)
	$(BIN)/pytest -q -n $(WORKERS) --dist loadgroup $(ARGS)

chaos: $(READY) ## Crash the controller at every write, then SIGKILL it in the sandbox (SEED picks the moments)
	$(BIN)/python -m tests.chaos sweep
	$(BIN)/python -m tests.chaos sigkill --seed $(or $(SEED),1)

bench: $(READY) ## Measure speed and scale on an idle machine (ARGS: --help)
	$(BIN)/python -m bench $(ARGS)

protoc = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Icnpg_nstance/wire=proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) proto/*.proto

lint: $(READY) ## Check style, types, import layers and that the stubs are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call protoc,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/cnpg_nstance/wire" $(WIRE) || \
	{ echo "The generated stubs are out of date: run 'make stubs'."; exit 1; }

format: $(READY) ## Format the code
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

stubs: $(READY) ## Generate the gRPC stubs from proto/
	$(call protoc,plugin)

check: lint test ## Everything that CI runs
