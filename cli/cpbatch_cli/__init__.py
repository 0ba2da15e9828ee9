"""The `cpbatch` command-line interface, a thin wrapper around the `cpbatch` package."""
