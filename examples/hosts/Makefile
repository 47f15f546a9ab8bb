# The hosts that need torchvision, in an environment of their own (about 6 GB).
PYTHON ?= python3
ROOT := ../..
VENV := $(ROOT)/.venv-hosts
# A folder of labelled SemanticKITTI scans. Without one, streets are simulated.
SCANS ?=
EXAMPLES := ptv3 smp_unet deeplabv3

.PHONY: test clean $(EXAMPLES)

test: $(VENV)/ready
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest -q -k torchvision_env \
		$(ROOT)/tests/attach/test_finding.py $(ROOT)/tests/test_examples.py

$(EXAMPLES): $(VENV)/ready
	$(VENV)/bin/python $@.py $(SCANS)

$(VENV)/ready: requirements.txt $(ROOT)/pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install -q --no-compile -r requirements.txt -e "$(ROOT)[lidar]"
	touch $@

clean:
	rm -rf $(VENV)
