PYTHON ?= python3
BIN := .venv/bin

# The oldest versions that the package promises. `make oldest TORCH=2.5` tries another.
TORCH ?= 2.4
OLD := .venv-torch-$(TORCH)
OLD_TESTS := tests/test_head.py tests/test_losses.py tests/test_fusion.py tests/test_health.py \
	tests/released/test_format2.py tests/bayes tests/readout tests/support \
	$(addprefix tests/attach/test_,$(addsuffix .py,wrap state export deployment layouts ownership)) \
	tests/test_docs.py::test_code_runs -k "not report_bad_labels_later"

.PHONY: demo test gpu lint hosts oldest

demo: .venv/lidar
	$(BIN)/gmm-nig demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

# With no card the CUDA tests skip, and the rest runs on a simulated device.
gpu: .venv/dev
	$(BIN)/pytest -q -m cuda; tests=$$?; $(BIN)/python benchmarks/gpu.py && exit $$tests

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

oldest: $(OLD)/ready
	CONDA_PREFIX=$(CURDIR)/$(OLD) OMP_NUM_THREADS=1 \
		$(OLD)/bin/pytest -q -n 2 --dist loadfile $(OLD_TESTS)

hosts:
	$(MAKE) -C examples/hosts

.venv/lidar .venv/dev: .venv/%: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==2.13.0
	$(BIN)/pip install -q -e ".[$*]"
	touch $@

# conda-forge, because PyPI's builds of these versions bring gigabytes of CUDA with them.
$(OLD)/ready: pyproject.toml
	micromamba create -q -y -p $(CURDIR)/$(OLD) -c conda-forge \
		python=3.10 'pytorch=$(TORCH).*=cpu_generic*' pip
	$(OLD)/bin/pip install -q --no-compile -e ".[lidar,onnx]" \
		hypothesis mpmath pytest pytest-xdist safetensors scipy
	touch $@
