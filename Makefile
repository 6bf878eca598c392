# Every target but the two for a GPU sets up what it needs, in $(VENV) or $(VISION_VENV).
PYTHON ?= python3
VENV ?= .venv
VISION_VENV ?= .venv-vision
PY := $(VENV)/bin/python
PIP := $(PY) -m pip install --quiet --disable-pip-version-check -c constraints.txt
PYTEST := $(PY) -m pytest -q -n 2 --dist worksteal
FROM_SOURCE := PYTHONPATH=$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}
VISION_TEST := $(VISION_VENV)/bin/python -m pytest -q -m vision --no-skips

.PHONY: demo demo-vision test test-all test-vision test-gpu lint docs bench bench-docs bench-gpu bench-gpu-tiny soak soak-vision wheel

demo: $(VENV)/.dev
	$(PY) examples/demo.py $(FOLDER)

# The same, with torchvision's transforms fused. About 6 GB of packages.
demo-vision: $(VISION_VENV)/.vision
	$(FROM_SOURCE) $(VISION_VENV)/bin/python examples/demo.py $(FOLDER)

test: $(VENV)/.dev
	$(PYTEST) -m "not full and not gpu and not vision"

# Everything that runs without a GPU. Needs gcc, g++ and Chromium, and about 6 GB of packages.
# ALL_TESTS=full leaves out what `make test` runs.
ALL_TESTS ?= full or not full
test-all: $(VENV)/.all
	$(PIP) ./examples/plugin
	$(PYTEST) -m "not gpu and not vision and ($(ALL_TESTS))" --no-skips

# The tests that need torchvision or timm, which are in tests/vision. About 6 GB of packages.
# The kernel is also tested on two older Pillows, which order their passes differently: the oldest
# that is supported, with the code for a CPU without AVX, and one in between.
test-vision: $(VISION_VENV)/.vision $(VISION_VENV)/pillow-10.4.0 $(VISION_VENV)/pillow-12.3.0
	$(FROM_SOURCE) $(VISION_TEST) tests/vision
	NUMBA_CPU_NAME=generic $(FROM_SOURCE):$(word 2,$^) $(VISION_TEST) tests/vision/test_fuse.py
	$(FROM_SOURCE):$(word 3,$^) $(VISION_TEST) tests/vision/test_fuse.py -k "kernel or proof or memory"

# These two install nothing: they run offline, with the Python and the torch that the GPU's machine has.
test-gpu:
	$(FROM_SOURCE) $(PYTHON) -m pytest -s -rs -m gpu --timeout 120 --require-gpu tests/gpu tests/compute

bench-gpu:
	$(FROM_SOURCE) $(PYTHON) -m benchmarks.gpu $(BENCH_GPU)

# The same code at a tiny size, on fakes. Needs gcc.
bench-gpu-tiny: $(VISION_VENV)/.vision
	$(FROM_SOURCE) $(VISION_VENV)/bin/python -m benchmarks.gpu --tiny -o build/bench-gpu-tiny.md

lint: $(VENV)/.dev
	$(PY) -m ruff check .
	$(PY) -m ruff format --check .
	$(PY) -m mypy

# Any warning, such as a broken link, fails. Open build/site/index.html to read the result.
docs: $(VENV)/.docs
	$(PY) -m mkdocs build --strict

# BENCH="waiting -r 9" runs one part, or more rounds. The results stay in build/bench.
bench: $(VENV)/.bench $(VISION_VENV)/.dali
	$(FROM_SOURCE) $(PY) -m benchmarks --vision-python $(VISION_VENV)/bin/python $(BENCH)

# Rewrites the tables and the chart of the README and docs/benchmarks.md from those results.
bench-docs: $(VENV)/.bench
	$(PY) -m benchmarks.publish

soak: $(VENV)/.dev
	$(PY) -m benchmarks.soak $(SOAK)

# The soak's one mode that needs torchvision.
soak-vision: $(VISION_VENV)/.vision
	$(FROM_SOURCE) $(VISION_VENV)/bin/python -m benchmarks.soak -m fused --batches 10000 $(SOAK)

wheel: $(VENV)/.dev
	$(PY) tests/check_install.py

$(VENV)/.dev: pyproject.toml constraints.txt requirements/dev.txt
	test -x $(PY) || $(PYTHON) -m venv $(VENV)
	$(PIP) -e . -r requirements/dev.txt
	touch $@

$(VENV)/.bench: $(VENV)/.dev requirements/bench.txt
	$(PIP) -r requirements/bench.txt
	touch $@

$(VENV)/.docs: $(VENV)/.dev requirements/docs.txt
	$(PIP) -r requirements/docs.txt
	touch $@

$(VENV)/.all: $(VENV)/.bench $(VENV)/.docs requirements/all.txt requirements/apart.txt requirements/oldest.txt
	$(PIP) -r requirements/all.txt
	$(PIP) --no-deps --upgrade --target $(VENV)/apart -r requirements/apart.txt
	$(PY) -m pip install --quiet --disable-pip-version-check --no-deps --upgrade --target $(VENV)/oldest -r requirements/oldest.txt
	touch $@

# It gets pinlane's dependencies but not pinlane, so that several checkouts can share it.
$(VISION_VENV)/.vision: pyproject.toml requirements/vision.txt
	test -x $(VISION_VENV)/bin/python || $(PYTHON) -m venv $(VISION_VENV)
	$(VISION_VENV)/bin/python -m pip install --quiet --disable-pip-version-check . -r requirements/vision.txt
	$(VISION_VENV)/bin/python -m pip uninstall --quiet --yes pinlane
	touch $@

$(VISION_VENV)/pillow-%: | $(VISION_VENV)/.vision
	$(VISION_VENV)/bin/python -m pip install --quiet --disable-pip-version-check --target $@ pillow==$*

$(VISION_VENV)/.dali: $(VISION_VENV)/.vision requirements/dali.txt
	$(VISION_VENV)/bin/python -m pip install --quiet --disable-pip-version-check -r requirements/dali.txt
	touch $@
