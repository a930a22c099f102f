PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
BENCH ?= demo experts float32 bfloat16 full-vae full-size service cache claims ranks workers crowd fast interfaces start growth upcycle

# The tests start hundreds of processes, and their install compiles only what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-long lint bench demo gpu-kit gpu-check

serve: .venv/installed
	$(BIN)/splitreel serve $(ARGS)

PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test: lint
	$(PYTEST) -m "not long" $(ARGS)

test-long: .venv/installed-dev
	$(PYTEST) -m long $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/installed-dev
	$(BIN)/python -u benchmarks/run.py $(BENCH) --results results/bench.jsonl

# Makes the demo's transformer again, from the dense model. It goes on where it was stopped.
DENSE := tests/fixtures/shapes-wan
demo: results/demo/trained
	cp $</model_index.json engine/splitreel/demo/
	cp $</transformer/* engine/splitreel/demo/transformer/
	$(MAKE) bench BENCH=demo-check

results/demo/trained: | .venv/installed-dev
	test -d $(@D)/clips || $(BIN)/python benchmarks/shapes.py $(@D)/clips
	test -d $(@D)/start || $(BIN)/splitreel upcycle $(DENSE) $(@D)/start --recipe channel-split --layers 1,3
	$(BIN)/splitreel train $(@D)/start --data $(@D)/clips --out $@ --teacher $(DENSE) --moe-only \
		--steps 3000 --batch-size 4 --learning-rate 3e-3 --validation-clips 48 --save-every 500

# docs/gpu-check.md describes these two targets and their variables.
GPU_KIT ?= gpu-kit
GPU_KIT_PYTHON ?= 3.12
GPU_KIT_PLATFORM ?= x86_64
gpu-kit:
	$(PYTHON) benchmarks/gpu_kit.py "$(GPU_KIT)" --python-version $(GPU_KIT_PYTHON) --platform $(GPU_KIT_PLATFORM)

GPU_PYTHON ?= $(if $(wildcard .venv/installed-dev),$(BIN)/python,$(PYTHON))
GPU_RESULTS ?= results/gpu-check
# The project's own environment has every package. Any other takes the missing ones from the kit.
KIT_OPTION = $(if $(filter-out $(BIN)/python,$(GPU_PYTHON)),$(if $(GPU_KIT),--kit "$(GPU_KIT)"))
gpu-check:
	$(GPU_PYTHON) benchmarks/gpu_check.py $(GPU_STAGES) --results "$(GPU_RESULTS)" $(KIT_OPTION) $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/installed-dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]' --no-compile
	touch $@ .venv/installed
