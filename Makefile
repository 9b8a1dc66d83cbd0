PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
EXTRAS ?= postgres
JAX := 0.12.2
OHIF := 3.13.2
OIDC_PROVIDER := 9.17.0
BIN := .venv/bin
GPU_PYTHON ?= $(BIN)/python
BUILT = $$(basename dist/*.whl | cut -d- -f2)
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
# Stops with instructions if pip would have to compile pyjpegls without a compiler or Python's headers.
CHECK_BUILD_TOOLS := $(BIN)/python deploy/check_build_tools.py
# Without cached bytecode, each node that a test starts would compile the source again.
CACHING := env -u PYTHONDONTWRITEBYTECODE
PYTEST := $(CACHING) $(BIN)/pytest --numprocesses 3 --dist loadfile

.PHONY: demo help install test test-slow test-all lint format dist wheels-everywhere bench bench-bundle gpu-check demo-bundle constraints clean

demo: .venv/.base ## Run a node and a small PACS, send phantom studies, and show the reports
	$(BIN)/toponode demo

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-18s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

install: .venv/.full ## Create .venv with every extra except gpu

test: .venv/.full ## Run the quick tests, skipping those whose peer programs are missing
	$(PYTEST) -m "not slow" $(PYTEST_ARGS)

test-slow: .venv/.full build/jax build/ohif build/oidc build/wheels ## Run the slow tests: training, fault injection, installation, OHIF
	$(PYTEST) -m slow $(PYTEST_ARGS)

test-all: test test-slow ## Run the quick and the slow tests

lint: .venv/.full ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.full ## Sort imports and format the code
	$(BIN)/ruff check --select I --fix .
	$(BIN)/ruff format .

dist: | $(BIN)/python ## Build the source archive, the wheel and its bill of materials, into dist/
	@$(CHECK_BUILD_TOOLS) --ignore-installed
	$(PIP) build hatchling cyclonedx-bom
	rm -rf dist
	$(BIN)/python -m build --no-isolation
	$(BIN)/python -m venv --clear --without-pip .venv/listed
	$(BIN)/python -m pip --python .venv/listed install --quiet --disable-pip-version-check --no-compile \
		--constraint constraints.txt --find-links dist "toponode[$(EXTRAS)]==$(BUILT)"
	sed "s/^dynamic = .*/version = \"$(BUILT)\"/" pyproject.toml > .venv/listed.toml
	$(BIN)/cyclonedx-py environment .venv/listed --pyproject .venv/listed.toml --output-reproducible \
		--output-file dist/toponode.cdx.json
	rm -rf .venv/listed*

bench: .venv/.full ## Run the benchmarks, each beside its baseline
	$(CACHING) $(BIN)/python -m tests.benchmarks $(BENCH_ARGS)

gpu-check: ## Verify and time this machine's GPU, with the installed packages
	PYTHONPATH=node:model:db:$$PYTHONPATH $(GPU_PYTHON) -m tests.benchmarks.gpu_check $(GPU_ARGS)

bench-bundle: .venv/.full ## Train a full-size network on noisy labels, for the benchmarks
	$(BIN)/python -m tests.benchmarks.train_noisy_labels build/bench

demo-bundle: .venv/.full ## Retrain the shipped demo bundle
	rm -rf build/phantoms build/demo
	$(BIN)/toponode dataset phantoms --out build/phantoms --patients 600
	$(BIN)/toponode train build/phantoms --out build/demo --size 160 --width 0.125 --depth 4 \
		--optimizer adam --learning-rate 0.002 --batch-size 24 --epochs 6
	rm -rf model/toponode_model/demo_bundle
	cp -r build/demo model/toponode_model/demo_bundle

constraints: ## Write the versions installed in .venv to constraints.txt
	$(BIN)/python -m pip list --format freeze --exclude toponode --exclude pip --exclude py-spy > constraints.txt

clean: ## Delete .venv and all build outputs
	rm -rf .venv build dist demo-output

$(BIN)/python:
	@$(PYTHON) -V 2>/dev/null | grep -qF " $(PYTHON_VERSION)." || { echo \
		"Toponode needs Python $(PYTHON_VERSION). Install it, or name it with: make PYTHON=/path/to/it"; exit 1; }
	$(PYTHON) -m venv .venv

# The viewer in which the tests open the reports. Without npm, those tests are skipped.
build/ohif:
	mkdir -p build
	-cd build && npm pack --silent @ohif/app@$(OHIF) && mkdir -p ohif.part \
		&& tar xzf ohif-app-$(OHIF).tgz -C ohif.part --strip-components 2 package/dist \
		&& rm ohif-app-$(OHIF).tgz && mv ohif.part ohif

# The OpenID Connect provider for the single sign-on tests, which are also skipped without npm.
build/oidc:
	-npm install --silent --ignore-scripts --prefix $@.part oidc-provider@$(OIDC_PROVIDER) && mv $@.part $@

# Keras's other backend. It stays out of .venv, where TensorFlow would import it.
build/jax: | $(BIN)/python
	$(PIP) --no-deps --upgrade --target $@.part jax==$(JAX) jaxlib==$(JAX) && mv $@.part $@

# Every wheel that is needed to build and install Toponode on a machine without a network.
# It includes a compiled wheel of pyjpegls, so that machine needs no compiler.
build/wheels: pyproject.toml constraints.txt | $(BIN)/python
	@$(CHECK_BUILD_TOOLS) --ignore-installed
	rm -rf $@ $@.part
	$(BIN)/python -m pip wheel --quiet --disable-pip-version-check --constraint constraints.txt \
		--wheel-dir $@.part '.[$(EXTRAS)]' hatchling
	rm $@.part/toponode-*.whl
	mv $@.part $@

# Fails unless the base install has wheels for each processor that it claims. The one exception is
# pyjpegls, which publishes none for Python 3.14. The compiled wheel is offered to pip under a
# platform-independent name, so that the dependencies of highdicom and pyjpegls are still checked.
wheels-everywhere: build/wheels ## Check that the dependencies have wheels for x86-64 and arm64
	rm -rf .venv/exempt-wheels
	mkdir .venv/exempt-wheels
	cp build/wheels/pyjpegls-*.whl .venv/exempt-wheels/$$(basename build/wheels/pyjpegls-*.whl | cut -d- -f1,2)-py3-none-any.whl
	$(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' > .venv/x86_64.txt
	grep -v x86_64 .venv/x86_64.txt > .venv/aarch64.txt
	for machine in x86_64 aarch64; do \
		$(PIP) --dry-run --ignore-installed --only-binary :all: --find-links .venv/exempt-wheels \
			--target .venv/nowhere --python-version $(PYTHON_VERSION) \
			$$(for glibc in 2014 _2_17 _2_24 _2_26 _2_27 _2_28 _2_34; do echo --platform manylinux$${glibc}_$$machine; done) \
			--requirement .venv/$$machine.txt || exit; \
	done

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	@$(CHECK_BUILD_TOOLS)
	$(PIP) --editable .
	touch $@

.venv/.full: pyproject.toml constraints.txt | $(BIN)/python
	@$(CHECK_BUILD_TOOLS)
	$(PIP) --editable '.[train,postgres,dev]'
	touch $@ .venv/.base
