PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt --no-compile
# pip would compile on one core. Some packages ship files that are not valid Python.
COMPILE := $(BIN)/python -m compileall -qq -j 0 .venv/lib || true

.PHONY: install demo test test-gpu test-cluster test-soak bench

install: .venv/installed

# PyTorch goes first and alone, so that no other package's range picks its build.
.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch==2.13.0
	$(PIP) --editable .
	$(COMPILE)
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[dev]'
	$(COMPILE)
	touch $@ .venv/installed-lm

demo: .venv/installed
	$(BIN)/python sweeps/motif_sweep.py --sizes 500 --num-samples 6 --eval-seeds 3 --out results/demo
	$(BIN)/python analysis/tables.py results/demo

# The tests themselves reach no network, so the one real model that they use is fetched here.
.venv/models: | .venv/installed-dev
	$(BIN)/hf download --quiet EleutherAI/pythia-14m --cache-dir $@.partial --exclude '*.bin'
	mv $@.partial $@

test: .venv/installed-dev .venv/models
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	$(BIN)/python -m compileall -q gamrl_ray
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadgroup

.venv/installed-lm: .venv/installed
	$(PIP) --editable '.[lm]'
	$(COMPILE)
	touch $@

# Without a .venv it installs nothing, so it also runs on a GPU machine that has no Ray.
test-gpu: $(if $(wildcard .venv/installed),.venv/installed-lm)
	$(if $(wildcard .venv/installed),$(BIN)/python,$(PYTHON)) -m tests.gpu

# Needs root on Linux, to make network namespaces.
test-cluster: .venv/installed-dev
	test -x /usr/sbin/sshd && test -x /usr/sbin/slurmd && command -v rsync && command -v ip || \
		(apt-get update -qq && apt-get install -y -qq --no-install-recommends \
		openssh-server rsync iproute2 slurmctld slurmd slurm-client munge)
	$(BIN)/pytest -m cluster

test-soak: .venv/installed-dev
	$(BIN)/pytest -m soak

bench: .venv/installed
	$(BIN)/python -m benchmarks $(ONLY)
