# The linters of .ci/run, from the active environment's `lint` extra, so that both use the same versions.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff check, entry: ruff check --fix, language: system, types_or: [python, jupyter] }
      - { id: format, name: ruff format, entry: ruff format, language: system, types_or: [python, jupyter, markdown] }
      - { id: mypy, name: mypy, entry: mypy toolkit, language: system, files: ^toolkit/, pass_filenames: false }
      - { id: layers, name: layers, entry: lint-imports, language: system, files: ^toolkit/, pass_filenames: false }
