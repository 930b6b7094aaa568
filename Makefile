PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed

.PHONY: quickstart test test-gpu lint format setup opengl

quickstart: setup
	$(BIN)/lerobot-like train --preset=quickstart --output_dir=outputs/quickstart --resume=auto

test: setup
	$(BIN)/pytest

test-gpu: setup
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'no CUDA GPU here')"
	$(BIN)/pytest -m gpu

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

setup: $(INSTALLED) opengl

opengl: $(INSTALLED)
	@$(BIN)/python -P lerobot_like/envs/opengl.py 2>/dev/null \
		|| { sh tools/apt-install libegl1 libgl1 libgl1-mesa-dri libosmesa6 && $(BIN)/python -P lerobot_like/envs/opengl.py; }

$(INSTALLED): pyproject.toml
	@$(PYTHON) -c "import sys; sys.exit(None if sys.version_info >= (3, 11) else 'Python 3.11+ is needed: make PYTHON=python3.11')"
	@$(PYTHON) -c "import ensurepip" 2>/dev/null \
		|| sh tools/apt-install $$($(PYTHON) -c "import sys; print('python%d.%d-venv' % sys.version_info[:2])")
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip
	$(BIN)/pip install --editable ".[accelerate,aloha,formats,pusht,wandb,dev]"
	touch $@
