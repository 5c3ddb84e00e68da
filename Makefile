# Any Python 3 will do here: it only installs uv, which finds or fetches the version in .python-version.
PYTHON ?= python3
UV ?= $(or $(shell command -v uv),.uv/bin/uv)
GET_UV = $(UV) --version >/dev/null 2>&1 || { $(PYTHON) -m venv --clear .uv && .uv/bin/pip install --quiet uv; }
VERSION := $(strip $(shell cat .python-version))
BIN := .venv/bin
INSTALLED := .venv/.installed-$(VERSION)

# Paths reach the shell as variables, never as text, so any file name is safe.
override SOURCE := $(value SOURCE)
override OUT := $(value OUT)
export SOURCE OUT

.PHONY: help install quickstart quickstart-text encode-latents tokenize ray-up ray-down test test-slow test-cluster test-gpu test-wheel lint reference bench gpu-report

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "make %-16s %s\n", $$1, $$2}' Makefile

install: $(INSTALLED) ## Build .venv; every other target does this when it has to

# A .venv of the right Python is kept, and with it a PyTorch that was chosen for the cluster's driver.
$(INSTALLED): pyproject.toml
	@$(GET_UV)
	$(BIN)/python --version 2>/dev/null | grep -qF ' $(VERSION).' || $(UV) venv --clear --seed --python $(VERSION) .venv
	$(UV) pip install --python $(BIN)/python --compile-bytecode --editable '.[dev]'
	touch $@

quickstart: $(INSTALLED) ## Encode, train, sample and score a small model in a few minutes [OUT=folder]
	$(BIN)/dit run quickstart --out "$${OUT:-runs/quickstart}" $(ARGS)

quickstart-text: $(INSTALLED) ## The same for text [OUT=folder]
	$(BIN)/dit run quickstart-text --out "$${OUT:-runs/quickstart-text}" $(ARGS)

tokenize: $(INSTALLED) ## Turn documents into token shards [SOURCE=folder OUT=folder ARGS='--tokenizer NAME']
	$(BIN)/dit tokenize "$$SOURCE" "$$OUT" $(ARGS)

encode-latents: $(INSTALLED) ## Turn images into latent shards [SOURCE=folder OUT=folder ARGS='--size 512']
	$(BIN)/dit encode "$$SOURCE" "$$OUT" $(ARGS)

ray-up: $(INSTALLED) ## Start a Ray head here, on loopback [ARGS=options of `ray start`]
	$(BIN)/python -m infra.launch.ray.head up $(ARGS)

ray-down: $(INSTALLED) ## Let its jobs save, and stop it
	$(BIN)/python -m infra.launch.ray.head down

test: $(INSTALLED) ## Run the quick tests on the CPU
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist worksteal -m 'not gpu and not slow' $(ARGS)

test-slow: $(INSTALLED) ## Run those with real weights, compiling or many processes
	CUDA_VISIBLE_DEVICES= $(BIN)/pytest -n 2 --dist worksteal -m 'slow and not gpu' $(ARGS)

test-cluster: $(INSTALLED) ## As root, test against Slurm, Ray, SeaweedFS and Prometheus, started on loopback
	tests/cluster/run $(BIN)/pytest -n 2 --dist worksteal tests/cluster $(ARGS)

test-gpu: $(INSTALLED) ## Check the GPU paths against fp32 on a CUDA device
	$(BIN)/pytest -m gpu $(ARGS)

test-wheel: $(INSTALLED) ## Install a built wheel elsewhere, and run it [ARGS=--fresh]
	@$(GET_UV)
	UV=$(UV) tests/wheel $(ARGS)

reference: $(INSTALLED) ## Write docs/reference.md from the settings
	$(BIN)/python -m pipeline.settings.reference >docs/reference.md

lint: $(INSTALLED) ## Run ruff, mypy and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

bench: $(INSTALLED) ## Time each stage beside its baseline [ARGS='train sample']
	$(BIN)/python -m benchmarks $(ARGS)

gpu-report: $(INSTALLED) ## Test and time one GPU, into gpu-report.md; it needs no network [ARGS='--out FILE']
	$(BIN)/python -m benchmarks.gpu_report $(ARGS)
