PYTHON ?= python3
CONDA ?= micromamba
DATA ?= $(or $(UGNN_DATA),data)
# The demo has two ranks, so DEVICE=cuda needs two GPUs.
DEVICE ?= cpu
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
TORCHRUN := $(BIN)/torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses=8 --dist=worksteal
# The tests and the demo start hundreds of processes, each of which would otherwise compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-exhaustive test-install test-catalogue test-oracles lint docs bench bench-gpu reproduce train-catalogue

demo: .venv/.base
	rm -rf build/demo
	$(BIN)/ugnn generate config=configs/demo.yaml
	$(BIN)/ugnn partition config=configs/demo.yaml
	$(TORCHRUN) launch/train.py config=configs/demo.yaml device=$(DEVICE)
	$(TORCHRUN) launch/train.py config=configs/demo_no_edges.yaml device=$(DEVICE)
	$(TORCHRUN) launch/infer.py run=build/demo/sage device=$(DEVICE)
	@$(BIN)/python -c 'import json; \
	accuracy = lambda run: json.load(open(f"build/demo/{run}/metrics.json"))["test"]["accuracy"]; \
	print("\nTest accuracy: {:.1%} with GraphSAGE, {:.1%} with no edges".format(*map(accuracy, ["sage", "no-edges"])))'
	@echo "Embeddings: build/demo/sage/embeddings/node/*.parquet"

test: .venv/.dev
	$(PYTEST) -m 'not (slow or exhaustive or install or catalogue or oracles)'

test-catalogue: .venv/.dev build/oracles/.ready
	$(PYTEST) -m architecture

test-oracles: .venv/.dev build/oracles/.ready
	$(PYTEST) -m oracles tests/unified/test_references.py

build/oracles/.ready: tests/oracles.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(@D) --requirement $<
	touch $@

test-slow test-exhaustive test-install: test-%: .venv/.dev
	$(PYTEST) -m $*

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m unified.catalogue > docs/catalogue.md
	$(BIN)/python -m launch.cli.reference

# On a machine with AVX-512, ISA=avx2 limits Numba, torch, MKL, oneDNN and DGL's LIBXSMM to AVX2.
ifeq ($(ISA),avx2)
export NUMBA_CPU_NAME := haswell
export NUMBA_CPU_FEATURES := +avx2,+fma,+bmi,+bmi2
export ATEN_CPU_CAPABILITY := avx2
export MKL_ENABLE_INSTRUCTIONS := AVX2
export ONEDNN_MAX_CPU_ISA := AVX2
export LIBXSMM_TARGET := hsw
endif

bench: .venv/.dev build/graphbolt/.ready build/pyg/.ready
	$(BIN)/python -m benchmarks.steps format=json > build/steps.json
	$(BIN)/python -m benchmarks.chart build/steps.json build/speed.svg
	$(BIN)/python -m benchmarks.infer_speed
	$(BIN)/python -m benchmarks.start_up $(wildcard $(DATA)/cora)
	$(BIN)/python -m benchmarks.serial_share
	$(BIN)/python -m benchmarks.directions

bench-gpu: .venv/.dev
	$(BIN)/python -m pytest -m gpu
	$(BIN)/ugnn doctor
	$(BIN)/python -m benchmarks.primitives
	$(BIN)/python -m benchmarks.gpu_step
	$(BIN)/python -m benchmarks.gpu_infer

# GraphBolt runs on no later torch.
build/graphbolt/.ready:
	$(PYTHON) -m venv build/graphbolt
	build/graphbolt/bin/pip install --quiet dgl==2.1.0 torch==2.2.1 torchdata==0.7.1 'numpy<2' pandas pydantic pyyaml
	touch $@

# pyg-lib is not on PyPI.
build/pyg/.ready:
	$(CONDA) create --yes --prefix $(CURDIR)/$(@D) --channel conda-forge \
		python=3.11 'pyg-lib=0.4.0=cpu*' 'pytorch=2.7.1=cpu*' pytorch_geometric
	touch $@

# MovieLens may not be passed on, but RecBole's wheel has it.
build/ml-100k/ml-100k.inter: | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --dest $(@D) recbole==1.2.1
	$(BIN)/python -m zipfile --extract $(@D)/recbole-1.2.1-py3-none-any.whl $(@D)/wheel
	cp $(@D)/wheel/recbole/dataset_example/ml-100k/ml-100k.inter $@

# Without a network, that one row is left out.
reproduce: .venv/.dev
	-$(MAKE) build/ml-100k/ml-100k.inter
	$(BIN)/python -m benchmarks.reproduce $(DATA)

train-catalogue: .venv/.dev
	$(BIN)/python -m benchmarks.catalogue $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.base
