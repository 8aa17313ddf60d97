PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
NVIDIA := $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')
AMD := $(and $(wildcard /dev/kfd),$(wildcard $(or $(ROCM_PATH),/opt/rocm)/lib/libamdhip64.so))
EXTRA ?= $(if $(NVIDIA),cuda,$(if $(AMD),rocm,cpu))
READY := $(VENV)/ready-$(EXTRA)
TORCH ?= torch==2.13.0
# Python compiles what is imported, once, which is a small part of what pip would compile.
PIP := $(BIN)/python -m pip install --quiet --no-compile
INSTALL := $(BIN)/uv pip install --quiet --python $(BIN)/python
unexport PYTHONDONTWRITEBYTECODE

OLDEST_ENGINE := $(shell sed -n 's/^cpu = .*onnxruntime>=\([0-9.]*\).*/\1/p' pyproject.toml)
ENGINE_TESTS := tests/test_engine_version.py tests/engines/test_ort_*.py tests/session/test_shapes.py \
	tests/session/test_inputs.py tests/session/test_masked_buckets.py \
	tests/dropin/test_inference_session.py tests/dropin/test_binding.py tests/dropin/test_install.py
EXPORTER := optimum-onnx==0.1.0 optimum==2.3.1 transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2 \
	sentence-transformers==5.7.0
EXPORT := PYTHONPATH=$(VENV)/exporter $(BIN)/python -m optimum.commands.optimum_cli export onnx

.PHONY: run test test-oldest check gpu

# On an NVIDIA GPU, the fastest install has PyTorch too.
run: $(READY) $(if $(filter cuda,$(EXTRA)),$(VENV)/has-torch)
ifeq ($(EXTRA),rocm)
	@echo "These benchmarks cannot use an AMD GPU, so this measures the CPU. For the GPU, run: $(BIN)/headrace bench MODEL.onnx"
endif
	$(BIN)/python -m benchmarks latency --only ranker
ifeq ($(EXTRA),cuda)
	$(BIN)/python -m benchmarks fused --only "resnet, B 1" --cache build/fused
endif

# GPU tests that run side by side would disturb each other's memory counts.
test: $(VENV)/has-torch $(VENV)/has-hip $(VENV)/exporter/ready build/decoders/t5.onnx
	$(BIN)/python -m pytest $(if $(filter cpu,$(EXTRA)),-n auto --maxprocesses 4 --dist worksteal)

# The second engine is in a folder of its own, which comes first on the path.
test-oldest: $(VENV)/onnxruntime-$(OLDEST_ENGINE)/ready $(VENV)/has-torch
	PYTHONPATH=$(abspath $(<D)) EXPECTED_ONNXRUNTIME=$(OLDEST_ENGINE) $(BIN)/python -m pytest -m "not gpu and not hip" $(ENGINE_TESTS)

check: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

gpu: $(VENV)/has-torch $(VENV)/exporter/ready build/distilgpt2/model.onnx build/t5-small/encoder_model.onnx \
		build/ms-marco-MiniLM-L6-v2/model.onnx build/decoders/t5.onnx
	@$(BIN)/python -c "import headrace; headrace.Device('cuda')"
	$(BIN)/python -m pytest -m gpu
	mkdir -p build
	$(BIN)/python -m benchmarks --json build/benchmarks.json
	$(BIN)/python -m benchmarks.soak --json build/soak.json

# onnxruntime and onnxruntime-gpu overwrite each other, so a change of extra starts afresh.
# uv takes a third of pip's time. The pip that comes with Python 3.11 takes twice as long as a new one.
# The clients come without their requirements, which would bring onnxruntime and PyTorch.
$(READY): pyproject.toml setup.py $(wildcard src/headrace/device/*.[ch])
	$(PYTHON) -m venv $(if $(filter-out $@,$(wildcard $(VENV)/ready-*)),--clear) $(VENV)
	$(PIP) uv
	$(INSTALL) "pip>=25" --editable ".[$(EXTRA),dev]"
	$(INSTALL) --no-deps rapidocr fastembed silero-vad piper-tts sentence-transformers
	touch $@

# Without a GPU, PyTorch's CPU build is enough, and far smaller: pip takes that where it is offered one.
$(VENV)/has-torch: $(READY)
	$(PIP) "$(TORCH)"
	touch $@

$(VENV)/onnxruntime-%/ready: $(READY)
	$(INSTALL) --no-deps --target $(@D) "onnxruntime==$*.*"
	touch $@

# optimum needs an older Transformers than the other tests, so it has a folder of its own, which comes first on the path.
$(VENV)/exporter/ready: $(READY)
	$(INSTALL) --no-deps --target $(@D) $(EXPORTER)
	touch $@

build/decoders/t5.onnx: tests/state/export.py | $(VENV)/has-torch $(VENV)/exporter/ready
	mkdir -p $(@D)
	PYTHONPATH=$(VENV)/exporter $(BIN)/python -W ignore $< $(@D)

# For the benchmarks.
build/distilgpt2/model.onnx: | $(VENV)/has-torch $(VENV)/exporter/ready
	$(EXPORT) --model distilbert/distilgpt2 --task text-generation-with-past $(@D)

build/t5-small/encoder_model.onnx: | $(VENV)/has-torch $(VENV)/exporter/ready
	$(EXPORT) --model google-t5/t5-small --task text2text-generation-with-past $(@D)

build/ms-marco-MiniLM-L6-v2/model.onnx: | $(VENV)/has-torch $(VENV)/exporter/ready
	$(EXPORT) --model cross-encoder/ms-marco-MiniLM-L6-v2 --task text-classification --library transformers $(@D)

# AMD's HIP runtime, for tests/hip/standin.py. Without it those tests skip, or fail if STANDIN_REQUIRED is set.
# Its packages have none in common with PyTorch's, so the two can install at once.
$(VENV)/has-hip: $(READY)
	micromamba create --yes --quiet --prefix $(abspath $(VENV))/rocm -c conda-forge hip-runtime-amd=6.3.3 rocr-runtime=6.3.3 \
		&& $(INSTALL) "rocm-bindings-hip>=10,<11" && touch $@ \
		|| { echo "AMD's HIP runtime could not be installed. Its tests need micromamba on x86-64 Linux."; test -z "$$STANDIN_REQUIRED"; }
