# Each target sets up what it needs in .venv. Choose the interpreter with PYTHON=python3.12.
PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(wildcard proto/robolearn/wire/v1/*.proto)
PROTOC := .protoc/bin/python -m grpc_tools.protoc -Iproto $(PROTOS)

.PHONY: demo test test-slow gpu lerobot extras lint proto check-proto docs

demo: .venv/runtime
	$(BIN)/robolearn demo

# Many tests wait for a robot's clock, so more of them run at once than two cores could compute.
test: .venv/installed
	$(BIN)/pytest -n 3 -m "not slow"

test-slow: .venv/installed
	$(BIN)/pytest -n 2 -m slow

# Without a GPU the first line fails and says why. The tests alone would only be skipped.
# GPU_PYTHON=python3 installs nothing, and uses an interpreter that has robolearn's dependencies,
# pytest, pytest-xdist, hypothesis and stable-baselines3.
GPU_RUN = PYTHONPATH="$(CURDIR)$${PYTHONPATH:+:$$PYTHONPATH}" $(or $(GPU_PYTHON),$(BIN)/python)
ROUNDS ?= 3
gpu: $(if $(GPU_PYTHON),,.venv/baseline)
	$(GPU_RUN) -m robolearn bench update --device cuda --seconds 2
	$(GPU_RUN) -m pytest -n auto --maxprocesses 8 -m cuda $$(grep -l ON_GPU tests/*/test_*.py)
	$(GPU_RUN) benchmarks/updates.py --device cuda --rounds $(ROUNDS)

# LeRobot caps torch and brings gigabytes with it, so it gets an environment of its own.
lerobot: .venv/installed .lerobot/installed
	LEROBOT_PYTHON=.lerobot/bin/python $(BIN)/pytest tests/tools/test_datasets.py -k lerobot

extras: .venv/installed
	ROBOLEARN_TEST_EXTRAS=1 $(BIN)/pytest tests/package/test_extras.py

# Only core/platform.py differs between systems, so only it is type-checked a second time.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --platform darwin
	$(BIN)/mypy --platform linux --cache-dir .mypy_cache/linux --follow-imports skip robolearn/core/platform.py
	$(BIN)/lint-imports

docs: .venv/installed
	$(BIN)/python scripts/settings_reference.py

proto: .protoc/installed
	$(PROTOC) --python_out=. --pyi_out=.

check-proto: .protoc/installed
	rm -rf .protoc/out && mkdir .protoc/out
	$(PROTOC) --python_out=.protoc/out --pyi_out=.protoc/out
	diff -r -x __init__.py -x __pycache__ .protoc/out/robolearn/wire/v1 robolearn/wire/v1

# The demo needs no development tools. It takes their pin of torch, because an open range can pull
# gigabytes that `make test` would then replace.
.venv/runtime: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable . $(shell grep -o 'torch==[0-9.]*' setup.cfg)
	touch $@

.venv/installed: setup.cfg
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@ .venv/runtime

.venv/baseline: .venv/installed
	$(BIN)/pip install --quiet stable-baselines3
	touch $@

# This generator's code runs on every protobuf from 4.25 on. It needs an old protobuf itself, so it
# gets an environment of its own.
.protoc/installed:
	$(PYTHON) -m venv .protoc
	.protoc/bin/pip install --quiet grpcio-tools==1.62.3 "setuptools<80"
	touch $@

.lerobot/installed:
	$(PYTHON) -m venv .lerobot
	.lerobot/bin/pip install --quiet lerobot
	touch $@
