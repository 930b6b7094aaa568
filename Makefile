PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
XLA_VENV ?= .venv-xla
EXTRAS ?= all,dev
LEROBOT_VENV ?= .venv-lerobot
PYTHON312 ?= python3.12
# Most of a test's time goes to starting processes, on one core.
IN_PARALLEL := OMP_NUM_THREADS=1
PARALLEL_FLAGS := --numprocesses=2 --dist=loadfile
CORE_TESTS := act datasets ddp diffusion from_lerobot launch lerobot_commands online settings training

.PHONY: quickstart test test-xla test-lowest test-gpu benchmark benchmark-gpu lint format setup setup-xla opengl

quickstart: setup
	$(BIN)/lerobot-like train --preset=quickstart --output_dir=outputs/quickstart --resume=auto

test: setup
	$(IN_PARALLEL) $(BIN)/pytest $(PARALLEL_FLAGS)

# torch_xla needs an older torch, and so an environment of its own. It also holds the rest at their lowest versions.
setup-xla:
	$(MAKE) setup VENV=$(XLA_VENV) EXTRAS=all,xla,dev LOWEST=yes

test-xla: setup-xla
	$(XLA_VENV)/bin/pytest -m xla

test-lowest: setup-xla
	$(IN_PARALLEL) $(XLA_VENV)/bin/pytest $(PARALLEL_FLAGS) $(CORE_TESTS:%=tests/test_%.py)

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'no CUDA GPU here')"
	$(BIN)/pytest -m gpu

# LeRobot's decoder needs FFmpeg's libraries, and is slower without them. ARGS="--repeats=1 --only loading" is quicker.
benchmark: setup $(LEROBOT_VENV)/.installed
	@command -v ffmpeg >/dev/null || sh tools/apt-install ffmpeg
	$(BIN)/python -m benchmarks.versus $(LEROBOT_VENV)/bin/python $(ARGS)

# It installs nothing, so that it also runs on a machine with no network.
benchmark-gpu:
	$(if $(wildcard $(LEROBOT_VENV)/.installed),LEROBOT_PYTHON=$(abspath $(LEROBOT_VENV))/bin/python) \
		$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu $(ARGS)

$(LEROBOT_VENV)/.installed:
	sh tools/make-python312-venv $(LEROBOT_VENV) $(PYTHON312)
	$(LEROBOT_VENV)/bin/pip install "lerobot[dataset,training,aloha,diffusion,pusht]==0.7.1"
	touch $@

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	-$(BIN)/ruff check --fix --quiet .
	$(BIN)/ruff format .

setup: $(INSTALLED) opengl
	@$(BIN)/python -c "import cv2" 2>/dev/null || sh tools/apt-install libgl1 libglib2.0-0  # For gym-pusht.

opengl: $(INSTALLED)
	@$(BIN)/python -P lerobot_like/envs/opengl.py 2>/dev/null \
		|| { sh tools/apt-install libegl1 libgl1 libgl1-mesa-dri libosmesa6 && $(BIN)/python -P lerobot_like/envs/opengl.py; }

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 11) else 'Python 3.11+ is needed: make PYTHON=python3.11')"
	@$(PYTHON) -c "import ensurepip" 2>/dev/null \
		|| sh tools/apt-install $$($(PYTHON) -c "import sys; print('python%d.%d-venv' % sys.version_info[:2])")
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/python -c "import sys; sys.exit(sys.version_info >= (3, 13))" || $(BIN)/pip install --quiet tools/no-labmaze/
	$(if $(LOWEST),$(BIN)/python tools/lowest-versions > $(VENV)/lowest.txt)
	$(BIN)/pip install --editable ".[$(EXTRAS)]" $(if $(LOWEST),--constraint $(VENV)/lowest.txt)
	touch $@
