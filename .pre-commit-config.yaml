# The hooks run the pinned tools in .venv, which `make lint` creates.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix
        language: unsupported
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format
        language: unsupported
        types: [python]
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports --no-logo
        language: unsupported
        types: [python]
        pass_filenames: false
