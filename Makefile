PYTHON ?= python3
VENV ?= .venv
# The versions that the project is developed on. Any torch from 2.10 on will do.
TORCH ?= torch==2.14.1 torchvision==0.29.1
# The oldest that is supported, since hosted notebooks lag.
OTHER_TORCH ?= 2.10.0
OTHER_PYTHON ?= $(PYTHON)

IN_PARALLEL = --numprocesses 2 --dist loadfile --durations 15
# What leans on torch's private API and on the words of its errors.
NEAR_TORCH = tests/recorder tests/checks tests/distributed/test_engines.py tests/memory/test_ledger.py
ALIKE_ON_ANY_TORCH = freed_with_their_trace or do_not_keep_their_calls or very_deep_graph
# What leans on IPython, ipykernel, nbclient and plotly, which are as old there as on Colab and Kaggle.
NEAR_JUPYTER = tests/ipython/test_notebook.py tests/ipython/test_while_a_cell_runs.py \
	tests/ipython/test_next_step.py tests/panels/test_answers.py \
	tests/sharing/test_reproductions.py::test_from_a_notebook_to_a_regression_test

BIN = $(VENV)/bin
OTHER = .venv-torch-$(OTHER_TORCH)

GPU ?= cuda
GPU_TESTS = $(shell grep -rl --include '*.py' 'mark\.gpu' tests)
# `make wheels` gathers these for a machine with this Python, torch and no network.
WHEELS = .wheels
WHEELS_PYTHON ?= 3.12
WHEELS_PLATFORMS ?= $(foreach glibc,2_28 2_27 2_24 2_17 2_5,manylinux_$(glibc)_x86_64) manylinux2014_x86_64
ifeq ($(wildcard $(VENV)/installed)$(if $(wildcard $(WHEELS)/*.whl),,none),)
GPU_SETUP = build/site/unpacked
GPU_PYTHON = PYTHONPATH="$(CURDIR):$(CURDIR)/build/site$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)
else
GPU_SETUP = $(VENV)/installed
GPU_PYTHON = $(BIN)/python
endif

ON_STAND_IN = PYTHONPATH="$(CURDIR)/tests$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(BIN)/pytest -p python_device --workbench-device python_device
STAND_IN_TESTS = tests/recorder/test_replay.py $(patsubst %,tests/checks/test_%.py,freed_graph \
	noncontiguous_view nonfinite silent_mutation stale_gradient zero_and_lost)
# These need the host's memory, a sparse tensor or an LSTM. Every reading on a device is deferred.
NOT_ON_STAND_IN = deferred or numpy or lstm or sparse_gradient or never_sees or a_debugger \
	or save_on_cpu or program5 or held_it_already or values_that_did_it or gives_other_values
STAND_IN_NOTEBOOKS = tour checkpoint-mismatch memory-leak nonfinite out-of-memory

.PHONY: compile lab test test-slow test-other-torch test-gpu test-exhaustive lint score score-repro bench docs \
	extension check-extension test-other-torch-all test-stand-in wheels

# An edited module of the hot path turns all of it back into Python until this has run.
compile: $(VENV)/installed
	$(BIN)/python hatch_build.py

lab: $(VENV)/installed
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) --ServerApp.root_dir=. \
		notebooks/tour.ipynb

test: $(VENV)/installed
	-$(BIN)/python hatch_build.py
	$(BIN)/pytest $(IN_PARALLEL) -m "not slow"
	$(BIN)/pytest --numprocesses 2 --dist loadscope --nbval --nbval-current-env notebooks/

test-slow: $(VENV)/installed
	$(BIN)/pytest $(IN_PARALLEL) -m slow

# A borrowed GPU is dear, so the notebooks run even if a test fails.
test-gpu: $(GPU_SETUP)
	status=0; \
	$(GPU_PYTHON) -m pytest --workbench-device $(GPU) -m gpu $(GPU_TESTS) || status=1; \
	$(GPU_PYTHON) -c "import torchvision" 2>/dev/null || without=torchvision; \
	$(GPU_PYTHON) -m pytest --workbench-device $(GPU) --nbval --nbval-current-env \
		$$(grep -L "import $${without:-nothing_is_left_out}" notebooks/*.ipynb) && exit $$status

wheels:
	rm -rf $(WHEELS)
	WORKBENCH_COMPILED=0 $(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir $(WHEELS) .
	$(PYTHON) -c "import tomllib; \
		needed = tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies']; \
		print(*(each for each in needed if not each.startswith('torch')), sep='\n')" \
		> $(WHEELS)/requirements.txt
	$(PYTHON) -m pip download --quiet --only-binary :all: --python-version $(WHEELS_PYTHON) \
		$(addprefix --platform ,$(WHEELS_PLATFORMS)) --dest $(WHEELS) \
		--requirement $(WHEELS)/requirements.txt nbval numpy
	cd $(WHEELS) && rm -f debugpy-* jedi-* widgetsnbextension-*  # Large, and only for an editor.
	du -sh $(WHEELS)

# The package's own wheel is there for its entry points. The code that runs is this folder's.
build/site/unpacked: $(wildcard $(WHEELS)/*.whl)
	rm -rf $(@D)
	for wheel in $^; do $(PYTHON) -m zipfile --extract $$wheel $(@D) || exit; done
	touch $@

test-stand-in: $(VENV)/installed
	$(ON_STAND_IN) -m gpu $(GPU_TESTS)
	$(ON_STAND_IN) -m "not models" -k "not ($(NOT_ON_STAND_IN))" $(STAND_IN_TESTS)
	echo "__import__('python_device')" > build/startup.py
	printf '[names]\nregex: python_device\nreplace: cuda\n' > build/names.cfg
	PYTHONSTARTUP=$(CURDIR)/build/startup.py $(ON_STAND_IN) --nbval --nbval-current-env \
		--nbval-sanitize-with build/names.cfg $(STAND_IN_NOTEBOOKS:%=notebooks/%.ipynb)

test-exhaustive: $(VENV)/installed
	$(BIN)/python tests/databases.py

# `make test` has the hot path compiled, so this has it as Python.
test-other-torch: export WORKBENCH_COMPILED = 0
test-other-torch: $(OTHER)/installed
	$(OTHER)/bin/pytest $(IN_PARALLEL) -m "not models" -k "not ($(ALIKE_ON_ANY_TORCH))" \
		$(NEAR_TORCH) $(NEAR_JUPYTER)
	$(OTHER)/bin/pytest --nbval --nbval-current-env notebooks/tour.ipynb

test-other-torch-all: $(OTHER)/installed
	$(OTHER)/bin/pytest $(IN_PARALLEL) -m "not models and not browser and not install"
	$(OTHER)/bin/pytest --nbval --nbval-current-env $(shell grep -L torchvision notebooks/*.ipynb)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# One of the 60 labels marks the call of `AvgPool2d(stride=0)`, where we name its constructor.
score: $(VENV)/installed
	$(if $(SCORER),,$(error give the path of the case scorer: make score SCORER=...))
	$(BIN)/python $(SCORER) --need 0.98
	$(BIN)/python $(SCORER) --no-rerun --need 0.98
	$(BIN)/python $(SCORER) $(dir $(SCORER))open-cases --no-rerun --need 1
	$(BIN)/python $(dir $(SCORER))score_fixes.py $(dir $(SCORER))cases $(dir $(SCORER))open-cases \
		--need 0.55

score-repro: $(VENV)/installed
	$(if $(CASES),,$(error give the folder of the cases: make score-repro CASES=...))
	$(BIN)/python benchmarks/reproductions.py $(CASES)

bench: compile
	status=0; for name in overhead stalls scale panels; do \
		$(BIN)/python benchmarks/$$name.py || status=1; \
	done; exit $$status

docs: $(VENV)/installed
	$(BIN)/python docs/generate.py

extension: $(VENV)/installed extensions/node_modules/.package-lock.json
	cd extensions && PATH="$(abspath $(BIN)):$$PATH" npm run build
	$(BIN)/pip install --quiet --no-deps --editable .

check-extension: $(VENV)/installed extensions/node_modules/.package-lock.json
	cd extensions && npm run lint && PATH="$(abspath $(BIN)):$$PATH" npm run build
	@test -z "$$(git status --porcelain extensions/prebuilt | tee /dev/stderr)" || \
		{ echo "the committed bundle is not what the source builds: make extension"; exit 1; }

extensions/node_modules/.package-lock.json: extensions/package-lock.json
	cd extensions && npm ci --ignore-scripts

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) --editable ".[dev]"
	touch $@

$(OTHER)/installed: pyproject.toml tests/hosted.txt
	$(OTHER_PYTHON) -m venv $(OTHER)
	WORKBENCH_COMPILED=0 $(OTHER)/bin/pip install --quiet "torch==$(OTHER_TORCH)" --requirement tests/hosted.txt --editable ".[test]"
	touch $@
