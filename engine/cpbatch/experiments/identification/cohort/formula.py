"""The terms of --formula, expanded by the rules of R and lme4, and the checks that need no data."""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from cpbatch.errors import InputError, Option
from cpbatch.experiments.identification.cohort.formula_syntax import (
    COMPARISON_OPERATORS,
    FormulaError,
    Node,
    parse_expression,
)
from cpbatch.settings import Settings
from cpbatch.stats.mixed_model import get_installation_error

type Term = tuple[Node, ...]  # The variables of an interaction, or one variable.


_FUNCTIONS = ("scale", "factor", "as.factor", "relevel", "I", "log", "log2", "log10", "sqrt", "exp", "abs")
_ARITHMETIC_OPERATORS = ("(", "+", "-", "*", "/", "^", *COMPARISON_OPERATORS)
_ROLE_COLUMNS = ("position", "listener")
_MAX_TERMS = 256


class TermList(NamedTuple):
    has_intercept: bool
    terms: tuple[Term, ...]  # Main effects first, then interactions by their order.


class RandomTerm(NamedTuple):
    """Random effects that are correlated with each other, and with no others."""

    effects: TermList
    grouping: Term


class ModelFormula(NamedTuple):
    fixed: TermList
    random: tuple[RandomTerm, ...]
    right_side: Node

    def __str__(self) -> str:
        return f"response ~ {self.right_side}"


def validate_formula(settings: Settings) -> Settings:
    """Return `settings`; raise `InputError` if its `formula` is invalid, or if glmm is not installed."""
    if settings.formula is not None:
        parse_formula(settings.formula)
        if installation_error := get_installation_error():
            raise InputError(t"{Option('formula')} can't be fitted, because {installation_error}.")
    return settings


def find_formula_columns(formula: str) -> list[str]:
    """Return the input columns that the right side of `formula` names, except `position` and `listener`."""
    names = dict.fromkeys(parse_formula(formula).right_side.iter_columns())
    return [name for name in names if name not in _ROLE_COLUMNS]


def parse_formula(formula: str) -> ModelFormula:
    """Return the terms of `formula`; raise `InputError` if it is invalid or unsupported."""
    try:
        if not isinstance(formula, str):
            raise FormulaError("it is not a string")
        right_side = _get_right_side(parse_expression(formula))
        random_terms: list[RandomTerm] = []
        fixed_terms = _build_term_list(right_side, random_terms)
        if not random_terms:
            raise FormulaError("it has no random effects. Add, for example, (1 + position | listener)")
        if not (fixed_terms.has_intercept or fixed_terms.terms):
            raise FormulaError("it has no fixed effects")
    except FormulaError as error:
        raise InputError(t"{Option('formula')} can't be used, because {error}.") from None
    except RecursionError:
        raise InputError(t"{Option('formula')} can't be used, because it is nested too deeply.") from None
    return ModelFormula(fixed_terms, tuple(dict.fromkeys(random_terms)), right_side)


def _get_right_side(tree: Node) -> Node:
    match tree:
        case Node("operator", "~", (right_side,) | (Node("column", "response"), right_side)):
            tree = right_side
        case Node("operator", "~", (left_side, _)):
            raise FormulaError(f"its left side is {left_side}. Write response, whatever the input calls that column")
    for name in tree.iter_columns():
        if name in ("response", "n", "."):
            raise FormulaError(f"{name!r} can't be a predictor")
    return tree


def _build_term_list(tree: Node, random_terms: list[RandomTerm] | None = None) -> TermList:
    """Expand the sum `tree`. Append its random terms to `random_terms`; if that is None, they are invalid."""
    has_intercept, variables = True, list[Node]()

    def expand(node: Node, is_summand: bool = False, is_subtracted: bool = False) -> list[frozenset[Node]]:
        nonlocal has_intercept
        match node:
            case Node("number", "0" | "1" as digit) if is_summand:
                has_intercept = (digit == "1") != is_subtracted
                return []
            case Node("operator", "(", (Node("operator", "|" | "||") as bar,)):
                if random_terms is None or is_subtracted or not is_summand:
                    raise FormulaError(f"the random term {node} must be added to the other terms with +")
                random_terms.extend(_expand_random_term(bar))
                return []
            case Node("operator", "|" | "||"):
                raise FormulaError("a random term needs parentheses, as in (1 | listener)")
            case Node("operator", "(" | "+", operands):
                return _deduplicate(term for operand in operands for term in expand(operand, is_summand, is_subtracted))
            case Node("operator", "-", (*minuends, subtrahend)):
                terms = [term for minuend in minuends for term in expand(minuend, is_summand, is_subtracted)]
                removed_terms = expand(subtrahend, is_summand, not is_subtracted)
                return [term for term in terms if term not in removed_terms]
            case Node("operator", ":" | "*" | "/" as operator, (left, right)):
                left_terms, right_terms = expand(left), expand(right)
                if operator == "/":
                    return _deduplicate([*left_terms, *_cross([frozenset().union(*left_terms)], right_terms)])
                main_terms = [*left_terms, *right_terms] if operator == "*" else []
                return _deduplicate([*main_terms, *_cross(left_terms, right_terms)])
            case Node("operator", "^", (base, Node("number", power))) if power.isdigit() and int(power) > 1:
                terms = base_terms = expand(base)
                if len(base_terms) == 1:
                    raise FormulaError(f"^ crosses terms, so {node} has no effect. For a power, write I({node})")
                for _ in range(min(int(power), len(base_terms)) - 1):
                    terms = _cross(base_terms, terms)
                return terms
            case Node("column" | "call"):
                _validate_variable(node)
                variables.append(node)
                return [frozenset([node])]
        raise FormulaError(f"{node} is not a term. Put arithmetic and comparisons inside I()")

    terms = sorted(expand(tree, is_summand=True), key=len)
    return TermList(has_intercept, tuple(tuple(sorted(term, key=variables.index)) for term in terms))


def _cross(left_terms: list[frozenset[Node]], right_terms: list[frozenset[Node]]) -> list[frozenset[Node]]:
    return _deduplicate(left | right for left, right in itertools.product(left_terms, right_terms))


def _deduplicate(terms: Iterable[frozenset[Node]]) -> list[frozenset[Node]]:
    unique_terms = list(dict.fromkeys(terms))
    if len(unique_terms) > _MAX_TERMS:
        raise FormulaError(f"it has more than {_MAX_TERMS} terms")
    return unique_terms


def _expand_random_term(bar: Node) -> list[RandomTerm]:
    """Return the independent random terms of `bar`, whose operator is | or ||."""
    effects = _build_term_list(bar.operands[0])
    if not (effects.has_intercept or effects.terms):
        raise FormulaError(f"({bar}) has no effects")
    blocks = [effects]
    if bar.value == "||":
        blocks = [TermList(True, ())] * effects.has_intercept + [TermList(False, (term,)) for term in effects.terms]
    return [RandomTerm(block, grouping) for grouping in _expand_grouping(bar.operands[1]) for block in blocks]


def _expand_grouping(node: Node) -> list[Term]:
    """Return the groupings of `node`, innermost first. As in lme4, a/b gives b:a and a."""
    match node:
        case Node("column") | Node("call", "factor" | "as.factor", (Node("column"),)):
            return [(node,)]
        case Node("operator", "(", (operand,)):
            return _expand_grouping(operand)
        case Node("operator", ":" | "/" as operator, (left, right)):
            outer, inner = _expand_grouping(left), _expand_grouping(right)
            if operator == "/":
                return [*((*grouping, *outer[0]) for grouping in inner), *outer]
            if len(outer) == len(inner) == 1:
                return [(*outer[0], *inner[0])]
    raise FormulaError(f"{node} is not a grouping. After |, write a column, a:b or a/b")


def _validate_variable(node: Node) -> None:
    if not any(node.iter_columns()):
        raise FormulaError(f"{node} names no column")
    _validate_expression(node)


def _validate_expression(node: Node) -> None:
    match node:
        case Node("call", name) if name not in _FUNCTIONS:
            raise FormulaError(f"{name}() is not supported. The functions are {', '.join(_FUNCTIONS)}")
        case Node("call", "scale", (operand, *options)):
            for option in options:
                if option.kind != "keyword" or option.value not in ("center", "scale") or not _is_boolean(option):
                    raise FormulaError(f"scale() takes only center = FALSE and scale = FALSE, not {option}")
            _validate_expression(operand)
        case Node("call", "relevel", (operand, Node("string") | Node("keyword", "ref", (Node("string"),)))):
            _validate_expression(operand)
        case Node("call", "relevel"):
            raise FormulaError('relevel() takes a factor and a level in quotes, as in relevel(group, ref = "control")')
        case Node("call", name, (_, _, *_)):
            raise FormulaError(f"{name}() takes only one argument here")
        case Node("keyword"):
            raise FormulaError(f"the argument {node} is not supported")
        case Node("operator", operator) if operator not in _ARITHMETIC_OPERATORS:
            raise FormulaError(f"{operator} is not supported inside a function")
        case _:
            for operand in node.operands:
                _validate_expression(operand)


def _is_boolean(keyword: Node) -> bool:
    return keyword.operands[0].kind == "boolean"
