repos:
  - repo: local
    hooks:
      - id: lint
        name: Ruff, mypy and import-linter
        entry: make lint
        language: system
        pass_filenames: false
        types_or: [python, toml]
