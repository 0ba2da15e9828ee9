"""The subset of R's expression syntax that --formula accepts: parsing, and formatting as R's `deparse` does."""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, NamedTuple

_NAME_PATTERN = r"(?:[^\W\d_]|\.(?!\d))[\w.]*"
_TOKEN_PATTERN = re.compile(
    r"\s*(?:(?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)"
    rf"|(?P<column>{_NAME_PATTERN}|`[^`]+`)"
    r"""|(?P<string>"[^"]*"|'[^']*')"""
    r"|(?P<operator>\|\||[=!<>]=|[-+*/:^~|(),=<>])|(?P<invalid>%\w*%|\S))"
)
COMPARISON_OPERATORS = ("==", "!=", "<", "<=", ">", ">=")
_PRECEDENCE_LEVELS = (("~",), ("|", "||"), COMPARISON_OPERATORS, ("+", "-"), ("*", "/"), (":",), ("^",))
_PRECEDENCES = {operator: level for level, operators in enumerate(_PRECEDENCE_LEVELS) for operator in operators}
_UNSPACED_OPERATORS = ("/", ":", "^")


class FormulaError(ValueError):
    """A formula that is invalid or cannot be fitted. The message is a clause that can follow "because"."""


class Node(NamedTuple):
    """A node of a syntax tree. Parentheses are the operator "(", and a named argument has the kind "keyword"."""

    kind: Literal["number", "string", "boolean", "column", "operator", "call", "keyword"]
    value: str
    operands: tuple[Node, ...] = ()

    def __str__(self) -> str:
        match self:
            case Node("string", text):
                return f'"{text}"'
            case Node("column", name) if not re.fullmatch(_NAME_PATTERN, name):
                return f"`{name}`"
            case Node("call", name, arguments):
                return f"{name}({', '.join(map(str, arguments))})"
            case Node("keyword", name, (argument,)):
                return f"{name} = {argument}"
            case Node("operator", operator, (operand,)):
                return f"({operand})" if operator == "(" else f"{operator}{operand}"
            case Node("operator", operator, operands):
                return (operator if operator in _UNSPACED_OPERATORS else f" {operator} ").join(map(str, operands))
        return self.value

    def iter_columns(self) -> Iterator[str]:
        """Yield the column names in this tree, from left to right."""
        if self.kind == "column":
            yield self.value
        for operand in self.operands:
            yield from operand.iter_columns()


def format_r_number(value: float) -> str:
    """Format `value` as R does: with up to 15 digits, and with an exponent only if that is shorter."""
    scientific_text = re.sub(r"\.?0*e", "e", f"{value:z.14e}")
    return min(f"{value:z.15g}", scientific_text, key=len)


def parse_expression(text: str) -> Node:
    """Return the syntax tree of `text`; raise `FormulaError` if it has none."""
    tokens = deque((str(match.lastgroup), match[0].strip()) for match in _TOKEN_PATTERN.finditer(text))
    tokens.append(("end", ""))
    tree = _parse_operation(tokens, 0)
    _consume_token(tokens, "", "an operator such as +")
    return tree


type _Tokens = deque[tuple[str, str]]  # The kind and the text of each unparsed token.


def _parse_operation(tokens: _Tokens, min_precedence: int) -> Node:
    left = _parse_operand(tokens)
    while (precedence := _PRECEDENCES.get(tokens[0][1], -1)) >= min_precedence:
        operator = tokens.popleft()[1]
        right = _parse_operation(tokens, precedence + (operator != "^"))  # Only ^ is right-associative.
        left = Node("operator", operator, (left, right))
    return left


def _parse_operand(tokens: _Tokens) -> Node:
    kind, text = tokens.popleft()
    if text in ("+", "-", "~"):
        return Node("operator", text, (_parse_operation(tokens, _PRECEDENCES["|" if text == "~" else "^"]),))
    if text == "(":
        operand = _parse_operation(tokens, 0)
        _consume_token(tokens, ")", "an operator or a closing parenthesis")
        return Node("operator", "(", (operand,))
    if kind == "number":
        return Node("number", format_r_number(float(text)) if float(text) < float("inf") else "Inf")
    if kind == "string":
        return Node("string", text[1:-1])
    if kind != "column":
        raise _create_token_error(text, "a term")
    if text in ("TRUE", "FALSE"):
        return Node("boolean", text)
    if tokens[0][1] != "(":
        return Node("column", text.strip("`"))
    arguments: list[Node] = []
    while not arguments or tokens[0][1] == ",":
        tokens.popleft()
        argument = _parse_operation(tokens, 0)
        if argument.kind == "column" and tokens[0][1] == "=":
            tokens.popleft()
            value = _parse_operation(tokens, 0)
            if value in (Node("column", "T"), Node("column", "F")):  # R's abbreviations of TRUE and FALSE.
                value = Node("boolean", value.value)
            argument = Node("keyword", argument.value, (value,))
        arguments.append(argument)
    _consume_token(tokens, ")", "an operator or a closing parenthesis")
    return Node("call", text, tuple(arguments))


def _consume_token(tokens: _Tokens, expected_text: str, description: str) -> None:
    if (text := tokens.popleft()[1]) != expected_text:
        raise _create_token_error(text, description)


def _create_token_error(text: str, description: str) -> FormulaError:
    return FormulaError(f"it {f'has {text!r}' if text else 'ends'} where {description} is expected")
