PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
WIRE := plugin/cnpg_nstance/wire
# Two cores carry three real stacks.
STACKS ?= 3
# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

# One line, and before anything is installed.
ifneq ($(filter e2e bench-outage,$(MAKECMDGOALS)),)
  MISSING := $(shell CNPG_MANAGER='$(CNPG_MANAGER)' CNPG_MANIFEST='$(CNPG_MANIFEST)' $(PYTHON) tests/e2e/host/preflight.py)
  $(if $(MISSING),$(error $(MISSING)))
endif
# The real stack ends with make, even if make is killed.
WITH_MAKE := exec setpriv --pdeathsig=KILL

.PHONY: help install demo test test-sandbox e2e chaos bench bench-outage lint format stubs copies check

help: ## List the targets
	@awk -F':.*## ' '/^[a-z-]+:.*## /{printf "  %-13s %s\n", $$1, $$2}' $(MAKEFILE_LIST)

install: $(READY) ## Create .venv with the plugin, the sandbox and the development tools

# Most of what is installed is never imported, so none of it is compiled ahead.
$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt -e '.[sandbox,dev]'
	@touch $@

demo: $(READY) ## Take a Cluster through its whole life in the sandbox
	$(BIN)/cnpg-nstance demo

PYTEST = $(BIN)/pytest -q --dist loadgroup --no-loadscope-reorder

test: $(READY) ## Run the unit tests and those on the virtual clock (ARGS goes to pytest)
	$(PYTEST) -n $(or $(WORKERS),auto) $(ARGS)

# These mostly wait, so more workers than cores pay off.
test-sandbox: $(READY) ## Run the tests on a real API server, in real time (ARGS goes to pytest)
	$(PYTEST) -n $(or $(WORKERS),6) -o testpaths=tests/sandbox $(ARGS)

e2e: $(READY) ## Run the tests on real kubelets and PostgreSQL, as root (docs/dev/e2e.md; ARGS goes to pytest)
	$(WITH_MAKE) $(BIN)/python -m tests.e2e -n $(STACKS) $(ARGS)

chaos: $(READY) ## Crash the controller at every write, SIGKILL it, explore overlapping faults (SEED, COUNT, JOBS)
	$(BIN)/python -m tests.chaos sweep
	$(BIN)/python -m tests.chaos sigkill --seed $(or $(SEED),1)
	$(BIN)/python -m tests.chaos explore --seed $(or $(SEED),1) --count $(or $(COUNT),500) $(if $(JOBS),--jobs $(JOBS))

bench: $(READY) ## Measure speed and scale on an idle machine (ARGS: --help)
	$(BIN)/python -m bench $(ARGS)

bench-outage: $(READY) ## Measure what clients see of each event, on the real stack (ARGS: --help)
	$(WITH_MAKE) $(BIN)/python -m bench.outage $(ARGS)

protoc = PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Icnpg_nstance/wire=proto \
	--python_out=$(1) --grpc_python_out=$(1) --mypy_out=quiet:$(1) --mypy_grpc_out=quiet:$(1) proto/*.proto

# COPY=ORIGINAL. Not links, which Flux drops from a Git source.
CHART := charts/cnpg-nstance/files
COPIES := $(CHART)/certificates.yaml=certs/certificates.yaml \
	$(CHART)/crd.yaml=manifests/crds/postgresmachines.yaml \
	$(CHART)/history.yaml=manifests/crds/postgreshistories.yaml \
	$(CHART)/fast-failover.yaml=manifests/fast-failover/rbac.yaml \
	$(CHART)/parameterrules.yaml=manifests/crds/parameterrules.yaml \
	$(CHART)/parameters.yaml=manifests/policy/parameters.yaml \
	$(CHART)/allow-lists.yaml=manifests/policy/allow-lists.yaml \
	$(CHART)/resize-policy.yaml=manifests/resize-policy/resize.yaml \
	$(CHART)/rbac.yaml=manifests/rbac/plugin.yaml \
	$(CHART)/team.yaml=manifests/rbac/team.yaml \
	$(CHART)/rules.yaml=manifests/monitoring/rules.yaml \
	manifests/crds/nstance.yaml=manifests/cluster-api/crds.yaml \
	manifests/rbac/cluster-api.yaml=manifests/cluster-api/rbac.yaml
copied = { echo "\# Generated from $${pair\#*=} by 'make copies'."; cat "$${pair\#*=}"; }

lint: $(READY) ## Check style, types, import layers, and that the stubs and copies are current
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	@fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call protoc,$$fresh) && \
	diff -r -x __init__.py -x __pycache__ "$$fresh/cnpg_nstance/wire" $(WIRE) || \
	{ echo "The generated stubs are out of date: run 'make stubs'."; exit 1; }
	@for pair in $(COPIES); do $(copied) | cmp -s - "$${pair%=*}" || \
	{ echo "$${pair%=*} is out of date: edit $${pair#*=}, and run 'make copies'."; exit 1; }; done

format: $(READY) ## Format the code
	$(BIN)/ruff check --fix-only --quiet .
	$(BIN)/ruff format .

stubs: $(READY) ## Generate the gRPC stubs from proto/
	$(call protoc,plugin)

copies: ## Generate the manifests that stand in two places
	@for pair in $(COPIES); do $(copied) > "$${pair%=*}"; done

check: lint test test-sandbox ## Everything that CI runs
