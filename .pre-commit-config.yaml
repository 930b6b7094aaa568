# What `make lint` runs, at the versions that pyproject.toml's dev extra pins.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        language: python
        additional_dependencies: [ruff==0.17.8]
        entry: ruff check --fix --force-exclude
        types: [python]
      - id: ruff-format
        name: ruff format
        language: python
        additional_dependencies: [ruff==0.17.8]
        entry: ruff format --force-exclude
        types: [python]
      # These two need the project's dependencies, so they run in its environment.
      - id: mypy
        name: mypy
        language: system
        entry: .venv/bin/mypy
        files: ^lerobot_like/
        pass_filenames: false
      - id: import-linter
        name: import-linter
        language: system
        entry: .venv/bin/lint-imports
        files: ^lerobot_like/
        pass_filenames: false
