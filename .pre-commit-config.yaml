# The hooks use the tools in .venv, so they check exactly what .ci/run checks.
repos:
  - repo: local
    hooks:
      - id: style
        name: ruff
        entry: make --silent lint-style
        language: unsupported
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: types
        name: mypy
        entry: make --silent lint-types
        language: unsupported
        files: ^(engine|cli)/|^pyproject\.toml$
        pass_filenames: false
      - id: imports
        name: import layers and cycles
        entry: make --silent lint-imports
        language: unsupported
        files: ^(engine|cli)/|^pyproject\.toml$
        pass_filenames: false
