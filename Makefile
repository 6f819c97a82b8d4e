PYTHON ?= python3
BIN := .venv/bin
RUN := .venv/.run
VENV := .venv/.dev
# Each core runs one file of tests at a time. Threads that spin would hold up the other files.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -n logical --maxprocesses 4 --dist loadfile

.PHONY: run test test-slow test-users lint asv bench wheels

run: $(RUN)  # make run ARGS="full --op matmul"
	$(BIN)/samebits run $(ARGS)

test: $(VENV)
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: $(VENV)
	.ci/install-engines
	$(PYTEST) -m slow --ignore tests/invariant/test_real_users.py $(ARGS)

# In a process of their own, since transformers looks only once for the packages that it may use.
test-users: .venv/.users
	PYTHONPATH=.venv/users $(BIN)/python -m pytest tests/invariant/test_real_users.py $(ARGS)

lint: $(VENV)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

asv: $(VENV)
	scripts/asv-run $(BIN)/python

bench: $(VENV)
	$(BIN)/python -m pytest benchmarks $(ARGS)

# What scripts/gpu-check needs beside torch, Triton and pytest, for a machine with no network.
wheels: $(RUN)
	$(BIN)/python -m pip download --quiet --dest wheels --only-binary :all: \
		--python-version $(or $(FOR_PYTHON),3.12) msgspec psutil rich typer

# The pin is for this venv alone. The package takes any torch from 2.11 on.
$(RUN): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet torch==2.13.0
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# litgpt stands apart, since its pin of huggingface-hub would pull transformers back.
$(VENV): $(RUN)
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/litgpt litgpt==0.5.13
	touch $@

.venv/.users: .ci/users.txt | $(VENV)
	$(BIN)/python -m pip install --quiet --no-deps --no-compile --upgrade --target .venv/users -r $<
	touch $@
