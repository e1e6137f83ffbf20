PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

# The install compiles no bytecode. Without a cache, each process of the tests would take twice as
# long to import TensorFlow.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test bench docs figures

install: $(INSTALLED)

$(INSTALLED): requirements.txt setup.py
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --requirement requirements.txt --editable .
	touch $@

demo: install
	$(BIN)/metrpo train --root_dir=runs/demo --gin_file=fast/pendulum.gin

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile

bench: install
	$(BIN)/python -m benchmarks.speed

docs: install
	$(BIN)/python docs/reference.py > docs/settings.md

figures: install
	$(BIN)/pip install --quiet sb3-contrib==2.9.2 stable-baselines3==2.9.2
	$(BIN)/python benchmarks/figure_runs.py
	$(BIN)/python benchmarks/figures.py
	$(BIN)/python benchmarks/same_step.py HalfCheetah-v5 Hopper-v5
