PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
XLA_VENV ?= .venv-xla
EXTRAS ?= all,dev
LEROBOT_VENV ?= .venv-lerobot
SEAWEEDFS ?= .venv-seaweedfs
PYTHON312 ?= python3.12
DEVICE := cuda
LEROBOT_LIKE_TEST_DATA ?= ../shared/data
PUSHT ?= $(LEROBOT_LIKE_TEST_DATA)/recorded/pusht_cchi_v7_replay.zarr
PYTHON_AS_IS := $(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON))
# Most of a test's time goes to starting processes, on one core.
IN_PARALLEL := OMP_NUM_THREADS=1
# In their own order, the long files of tests/integration come early enough for short ones to fill the end.
PARALLEL_FLAGS := --numprocesses=2 --dist=loadfile --no-loadscope-reorder
# Where it is set, each of those processes would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
SLURM_PACKAGES := slurmctld slurmd slurm-client munge iproute2
CORE_TESTS := tests/config tests/training tests/runs tests/released/test_stored_files.py \
	tests/datasets/test_datasets.py tests/integration/test_ddp.py \
	tests/integration/test_launch.py $(addprefix tests/policies/test_,act.py diffusion.py from_lerobot.py onnx.py)

.PHONY: quickstart test test-unit test-tutorial test-xla test-lowest test-cluster test-gpu check-gpu benchmark benchmark-learning benchmark-gpu lint format setup setup-xla opengl

quickstart: setup
	$(BIN)/lerobot-like train --preset=quickstart --output_dir=outputs/quickstart --resume=auto

test: setup
	$(IN_PARALLEL) $(BIN)/pytest $(PARALLEL_FLAGS)

test-unit: setup
	$(IN_PARALLEL) $(BIN)/pytest $(PARALLEL_FLAGS) --ignore=tests/integration -m "not slow and not xla and not cluster"

test-tutorial: setup
	$(IN_PARALLEL) $(BIN)/pytest -m tutorial tests/integration/test_tutorial.py

# torch_xla needs an older torch, and so an environment of its own. It also holds the rest at their lowest versions,
# which the extras language and metaworld do not allow.
setup-xla:
	$(MAKE) setup VENV=$(XLA_VENV) EXTRAS=accelerate,aloha,deepspeed,formats,onnx,pusht,s3,serve,tensorboard,wandb,xla,dev LOWEST=yes

test-xla: setup-xla
	$(XLA_VENV)/bin/pytest -m xla

test-lowest: setup-xla
	$(IN_PARALLEL) $(XLA_VENV)/bin/pytest $(PARALLEL_FLAGS) $(CORE_TESTS)

test-cluster: $(INSTALLED) $(SEAWEEDFS)/bin/weed
	@dpkg -s $(SLURM_PACKAGES) >/dev/null 2>&1 || sh tools/apt-install $(SLURM_PACKAGES)
	$(IN_PARALLEL) PATH="$(abspath $(SEAWEEDFS))/bin:$$PATH:/usr/sbin" \
		sh tools/isolated $(BIN)/python -m pytest -p no:cacheprovider -m cluster tests/cluster $(ARGS)

$(SEAWEEDFS)/bin/weed:
	@command -v micromamba >/dev/null || { echo "error: SeaweedFS comes from conda-forge. Install micromamba, or set SEAWEEDFS to a folder that has bin/weed." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(abspath $(SEAWEEDFS)) --override-channels --channel conda-forge "seaweedfs>=4.18"

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'no CUDA GPU here')"
	$(BIN)/pytest -m gpu

# LeRobot's decoder needs FFmpeg's libraries, and is slower without them. ARGS="--repeats=1 --only loading" is quicker.
benchmark: setup $(LEROBOT_VENV)/.installed
	@command -v ffmpeg >/dev/null || sh tools/apt-install ffmpeg
	$(BIN)/python -m benchmarks.versus $(LEROBOT_VENV)/bin/python $(ARGS)

# Several hours. ROWS="quickstart walker-walk" runs only those. PUSHT is Diffusion Policy's demonstrations.
benchmark-learning: setup
	$(BIN)/python -m benchmarks.learning $(ROWS) --pusht="$(PUSHT)" $(ARGS)

# These two install nothing, so that they also run on a machine with no network. DEVICE=cpu rehearses the first.
check-gpu:
	$(PYTHON_AS_IS) -m benchmarks.check_gpu --device=$(DEVICE) $(ARGS)

benchmark-gpu:
	$(if $(wildcard $(LEROBOT_VENV)/.installed),LEROBOT_PYTHON=$(abspath $(LEROBOT_VENV))/bin/python) \
		$(PYTHON_AS_IS) -m benchmarks.gpu $(ARGS)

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
	$(BIN)/pip install --quiet --no-deps openpi-client==0.1.2  # For the server's tests. It asks for NumPy 1, and runs on 2.
	touch $@
