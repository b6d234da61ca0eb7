PYTHON ?= python3
DATA ?= $(or $(UGNN_DATA),data)
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
TORCHRUN := $(BIN)/torchrun --nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1

.PHONY: demo test lint docs bench reproduce

demo: .venv/.base
	rm -rf build/demo
	$(BIN)/ugnn generate config=configs/demo.yaml
	$(BIN)/ugnn partition config=configs/demo.yaml
	$(TORCHRUN) launch/train.py config=configs/demo.yaml
	$(TORCHRUN) launch/train.py config=configs/demo_no_edges.yaml
	$(TORCHRUN) launch/infer.py run=build/demo/sage
	@$(BIN)/python -c 'import json; \
	accuracy = lambda run: json.load(open(f"build/demo/{run}/metrics.json"))["test"]["accuracy"]; \
	print("\nTest accuracy: {:.1%} with GraphSAGE, {:.1%} with no edges".format(*map(accuracy, ["sage", "no-edges"])))'
	@echo "Embeddings: build/demo/sage/embeddings/node/*.parquet"

test: .venv/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses=8 --dist=worksteal

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python -m unified.catalogue > docs/catalogue.md

bench: .venv/.base
	$(BIN)/python -m benchmarks.sage_step
	$(BIN)/python -m benchmarks.primitives

reproduce: .venv/.base
	$(BIN)/python -m benchmarks.reproduce $(DATA)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[dev]'
	touch $@ .venv/.base
