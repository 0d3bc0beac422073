PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

# As root, PostgreSQL runs as nobody, who may not be able to read the checkout.
SERVERS ?= $(if $(filter 0,$(shell id -u)),/opt/histopick-servers,$(CURDIR)/.servers)
WITH_SERVERS := PATH="$(SERVERS)/bin:$$PATH"

.PHONY: install servers demo run stack up images constraints test test-fast test-lowest test-images lint format bench gpu-check soak study

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# What the tests start. Without micromamba, those on the PATH are used.
PROGRAMS := postgresql redis-server minio-server \
	caddy docker-compose etcd kubernetes-client kubernetes-server prometheus

servers:
	@if ! grep -qsx '$(PROGRAMS)' "$(SERVERS)/.installed" && command -v micromamba >/dev/null; then \
		micromamba create --quiet --yes --prefix "$(SERVERS)" --channel conda-forge $(PROGRAMS) \
		&& echo '$(PROGRAMS)' > "$(SERVERS)/.installed"; \
	fi

# The API image's libraries and no others, for the tests to run its services in.
.venv/api/.installed: deploy/api-requirements.txt deploy/constraints.txt | $(INSTALLED)
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --requirement $< --constraint deploy/constraints.txt
	touch $@

# Pins the images to the versions that the tests run with here.
constraints: $(INSTALLED)
	{ echo '# Written by `make constraints`.'; $(BIN)/pip freeze --exclude-editable; } > deploy/constraints.txt

.env:
	umask 077 && deploy/new-secrets compose > $@

COMPOSE ?= docker compose

up: .env
	$(COMPOSE) up --build --detach --wait
	@echo "histopick is at http://$$($(COMPOSE) port proxy 8000)"
	@$(COMPOSE) exec -T registry histopick admin token --team lab --role admin --name first --if-none

# Docker's client may be installed where no engine runs.
BUILDER ?= $(shell docker version >/dev/null 2>&1 && echo docker || echo buildah)
TARGETS ?= api worker worker-cpu
TAG ?= latest
SOURCE ?= .
export BUILDAH_LAYERS ?= true

images:
	@set -e; for target in $(TARGETS); do \
		$(BUILDER) build $(BUILD_OPTIONS) \
			--target $$target --tag histopick-$$target:$(TAG) "$(SOURCE)"; \
	done
	@$(BUILDER) images --filter 'reference=histopick-*'

stack: $(INSTALLED) servers
	@$(WITH_SERVERS) $(BIN)/python -m tools.stack

demo: $(INSTALLED)
	@$(BIN)/histopick demo

# The shell reads the paths from the environment, so spaces and quotes in them are safe.
run: $(INSTALLED)
	@test -n "$$CHECKPOINTS" -a -n "$$TILES" || { echo 'usage: make run CHECKPOINTS=DIR TILES=DIR' >&2; exit 2; }
	@$(BIN)/histopick evaluate "$$CHECKPOINTS" --profile quick --tiles "$$TILES" --benchmark "tiles=$$TILES"

# Many tests wait for a server or a worker, so two cores keep three of them going.
TESTERS ?= $(if $(filter 1 2 3,$(shell getconf _NPROCESSORS_ONLN)),3,4)
test: $(INSTALLED) servers .venv/api/.installed
	$(WITH_SERVERS) $(BIN)/pytest --numprocesses $(TESTERS) --dist loadfile --no-loadscope-reorder

# The tests of the deployments, in containers of the built images. It needs root, buildah and bwrap.
test-images: $(INSTALLED) servers
	$(MAKE) images BUILDER=buildah
	$(WITH_SERVERS) $(BIN)/pytest --images -o faulthandler_timeout=3600 \
		tests/deployment/test_running.py tests/deployment/test_upgrade.py

# These need no server, browser or worker.
test-fast: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 tests/unit

# The library's tests, with each dependency at its lower bound. It downloads about 3 GB.
# One test is left out, since torch 2.6 cannot shard a model on CPUs.
LOWEST := .peers/lowest
test-lowest:
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct \
		--editable '.[lightning,server,trainer]'
	$(LOWEST)/bin/pip freeze --exclude-editable > $(LOWEST)/held.txt
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --constraint $(LOWEST)/held.txt \
		hydra-core hypothesis ipykernel nbclient openpyxl peft playwright pytest pytest-xdist \
		tensorboard webdataset
	$(LOWEST)/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile tests/unit tests/torch \
		tests/integration/test_callbacks.py tests/integration/test_python.py -k 'not test_two_ranks_log'

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/hadolint Dockerfile

format: $(INSTALLED)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# A benchmark is a module of perf/ or validation/. It writes JSON to .bench, and fails on a miss.
BENCH = $(BIN)/python -m tools.bench $(if $(wildcard perf/$*.py),perf,validation).$*
PERF := sweep in_place devices busy probes averaging importing reading packing eva maths overhead \
	scale limits nuclei platform training held_out miso dashboard claims watching explaining
# These, and bench-real_probes and bench-ladder, read real data from HISTOPICK_TEST_DATA.
SELECTION := real_curves short_runs simulated_runs computed_scores seeds budgets \
	budget_on_a_real_run explanations

# One miss does not stop the others.
bench:
	@$(MAKE) --keep-going $(addprefix bench-,$(PERF) $(SELECTION) verdicts advice)

bench-selection:
	@$(MAKE) --keep-going $(addprefix bench-,$(SELECTION) sweep)

bench-dashboard bench-claims: bench-%: $(INSTALLED) servers
	$(WITH_SERVERS) $(BENCH)

bench-platform: $(INSTALLED) servers .peers/mlflow/bin/mlflow
	$(WITH_SERVERS) $(BIN)/python -m tools.bench perf.registry .peers/mlflow/bin/mlflow

bench-eva: $(INSTALLED) .peers/eva/bin/eva
	$(BIN)/python -m tools.bench perf.beside_eva .peers/eva/bin/eva

bench-evas_scores: $(INSTALLED) .peers/eva/bin/eva
	$(BENCH) .peers/eva/bin/eva

bench-evas_splits: $(INSTALLED) .peers/eva/bin/eva
	$(BENCH) .peers/eva/bin/python

.peers/eva/bin/eva:
	$(PYTHON) -m venv .peers/eva
	.peers/eva/bin/pip install --quiet 'kaiko-eva[vision]==0.4.5' jsonargparse==4.31.0

.peers/mlflow/bin/mlflow:
	$(PYTHON) -m venv .peers/mlflow
	.peers/mlflow/bin/pip install --quiet mlflow psycopg2-binary

# These need the Kather tiles: make bench-learning TILES=DIR
bench-learning bench-bags: bench-%: $(INSTALLED)
	$(BENCH) "$$TILES"

bench-predictions bench-paper_decoder: bench-%: $(INSTALLED)
	$(BENCH) "$$HISTOPICK_TEST_DATA"

bench-%: $(INSTALLED)
	$(BENCH)

# Needs an NVIDIA GPU, and nothing from the network.
gpu-check: $(INSTALLED)
	$(BIN)/python -m perf.gpu_check gpu-check.json

# About two hours on a CPU, and it resumes if it is stopped. It needs HISTOPICK_TEST_DATA.
study: $(INSTALLED)
	$(BIN)/python -m validation.study

# An hour, so it is no part of `make bench`.
MINUTES ?= 60
soak: $(INSTALLED) servers
	$(WITH_SERVERS) $(BIN)/python -m tools.bench perf.soak $(MINUTES)
