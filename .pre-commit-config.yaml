# After `make install`:  .venv/bin/pre-commit install
repos:
  - repo: local # the versions in .venv, so that a commit and `make lint` agree
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: reference
        name: settings reference
        entry: make --silent reference
        language: system
        files: ^pipeline/(settings|sweeps)/
        pass_filenames: false
