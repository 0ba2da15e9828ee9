"""A script that fails on any import cycle, including function-level imports. import-linter checks only layers."""

import graphlib

import grimp

graph = grimp.build_graph("cpbatch", "cpbatch_cli", cache_dir=None)
graphlib.TopologicalSorter({name: graph.find_modules_directly_imported_by(name) for name in graph.modules}).prepare()
