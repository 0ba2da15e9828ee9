"""Replacement of the column names in --formula by their spellings in the input."""

from collections.abc import Mapping

from cpbatch.experiments.identification.cohort.formula import parse_formula
from cpbatch.experiments.identification.cohort.formula_syntax import Node


def rename_formula_columns(formula: str, new_names: Mapping[str, str]) -> str:
    """Return `formula` with each column that is a key of `new_names` renamed."""

    def rename_columns(node: Node) -> Node:
        kind, text, operands = node
        return Node(kind, new_names.get(text, text) if kind == "column" else text, tuple(map(rename_columns, operands)))

    model = parse_formula(formula)
    return str(model._replace(right_side=rename_columns(model.right_side)))
