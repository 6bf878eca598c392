# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(PY) -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-all test-gpu lint bench soak wheel

demo: $(VENV)/.dev
	$(PY) examples/demo.py $(FOLDER)

test: $(VENV)/.dev
	$(PYTEST) -m "not full and not gpu"

# Everything that runs without a GPU. Needs gcc, g++ and Chromium, and about 6 GB of packages.
test-all: $(VENV)/.all
	$(PIP) ./examples/plugin
	$(PYTEST) -m "not gpu" --no-skips

# Installs nothing: it runs offline, with the Python and the torch that the GPU's machine has.
test-gpu:
	PYTHONPATH=src $(PYTHON) -m pytest -s -rs -m gpu tests/gpu tests/compute

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

bench: $(VENV)/.bench
	$(PY) -m benchmarks

soak: $(VENV)/.dev
	$(PY) -m benchmarks.soak $(SOAK)

wheel: $(VENV)/.dev
	$(PY) tests/check_install.py

$(VENV)/.dev: pyproject.toml constraints.txt requirements/dev.txt
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PIP) -e . -r requirements/dev.txt
	touch $@

$(VENV)/.bench: $(VENV)/.dev requirements/bench.txt
	$(PIP) -r requirements/bench.txt
	touch $@

$(VENV)/.all: $(VENV)/.bench requirements/all.txt requirements/apart.txt
	$(PIP) -r requirements/all.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/apart -r requirements/apart.txt
	touch $@
