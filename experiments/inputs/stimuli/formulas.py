"""SyntaxGym's prediction formulas, parsed into data. Nothing in one is ever run as code."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from ....models.errors import HeadwiseError
from ..cells import quoted
from ..limits import Limit

LENGTH = Limit(10_000, "characters in a formula", "split it into several predictions")
DEPTH = Limit(50, "levels of brackets in a formula", "remove those that are not needed")

_TOKEN = re.compile(
    r"""\(\s*(?P<region>\d{1,9}|\*)\s*;\s*%(?P<condition>[^%]+)%\s*\)
    | (?P<number>(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d{1,2})?)
    | \S""",
    re.VERBOSE,
)
_CLOSING = {"(": ")", "[": "]"}


class Region(NamedTuple):
    number: int | None  # None for the whole sentence
    condition: str


Sum = tuple[tuple[int, Region | float], ...]  # each term with its sign


@dataclass(frozen=True)
class Clause:
    text: str
    operator: str  # <, > or =
    left: Sum
    right: Sum

    @property
    def regions(self) -> list[Region]:
        return [term for _, term in self.left + self.right if isinstance(term, Region)]


@dataclass(frozen=True)
class Junction:
    operator: str  # & or |
    parts: tuple["Clause | Junction", ...]


@dataclass(frozen=True)
class Prediction:
    formula: str
    tree: Clause | Junction
    clauses: tuple[Clause, ...]  # its comparisons in order, without repeats


def parse_formula(formula: str, where: str) -> Prediction:
    LENGTH.check(len(formula), where)
    parser = _Parser(" ".join(formula.split()), where)
    tree = parser.junction("|", 0)
    if parser.next:
        raise parser.unexpected("an operator")
    return Prediction(parser.text, parser.claim(tree), tuple(dict.fromkeys(parser.clauses)))


class _Parser:
    """Recursive descent. From the loosest binding: |, &, comparisons, + and -."""

    def __init__(self, text: str, where: str) -> None:
        self.text, self.where = text, where
        self.tokens = list(_TOKEN.finditer(text))
        self.at = 0
        self.clauses: list[Clause] = []

    @property
    def next(self) -> str:
        return self.tokens[self.at][0] if self.at < len(self.tokens) else ""

    def take(self, *symbols: str) -> str:
        symbol = self.next if self.next in symbols else ""
        self.at += bool(symbol)
        return symbol

    def junction(self, operator: str, depth: int) -> Sum | Clause | Junction:
        parts = []
        while not parts or self.take(operator):
            parts.append(self.junction("&", depth) if operator == "|" else self.comparison(depth))
        return parts[0] if len(parts) == 1 else Junction(operator, tuple(map(self.claim, parts)))

    def comparison(self, depth: int) -> Sum | Clause | Junction:
        first = self.at
        left = self.sum(depth)
        if not (operator := self.take("<", ">", "=")):
            return left
        right = self.sum(depth)
        text = self.text[self.tokens[first].start() : self.tokens[self.at - 1].end()]
        self.clauses.append(Clause(text, operator, self.terms(left), self.terms(right)))
        return self.clauses[-1]

    def sum(self, depth: int) -> Sum | Clause | Junction:
        symbol = self.take("+", "-")
        operand = self.operand(depth)
        if not symbol and self.next not in ("+", "-"):
            return operand
        terms = self.terms(operand, negated=symbol == "-")
        while symbol := self.take("+", "-"):
            negated = (symbol == "-") != (self.take("+", "-") == "-")
            terms += self.terms(self.operand(depth), negated=negated)
        return terms

    def operand(self, depth: int) -> Sum | Clause | Junction:
        if bracket := self.take(*_CLOSING):
            DEPTH.check(depth + 1, self.where)
            inner = self.junction("|", depth + 1)
            if not self.take(_CLOSING[bracket]):
                raise self.unexpected(repr(_CLOSING[bracket]))
            return inner
        if len(self.next) < 2 and not self.next.isdecimal():
            raise self.unexpected("a region or a number")
        token = self.tokens[self.at]
        self.at += 1
        if token["number"]:
            return ((1, float(token["number"])),)
        number = None if token["region"] == "*" else int(token["region"])
        return ((1, Region(number, token["condition"].strip())),)

    def terms(self, node: Sum | Clause | Junction, *, negated: bool = False) -> Sum:
        if not isinstance(node, tuple):
            raise self.refusal("a comparison is used as a number")
        return tuple((-sign if negated else sign, term) for sign, term in node)

    def claim(self, node: Sum | Clause | Junction) -> Clause | Junction:
        if isinstance(node, tuple):
            raise self.refusal("a number is not compared with anything")
        return node

    def unexpected(self, expected: str) -> HeadwiseError:
        rest = quoted(self.text[self.tokens[self.at].start() :]) if self.next else "the end"
        return self.refusal(f"expected {expected} at {rest}")

    def refusal(self, cause: str) -> HeadwiseError:
        return HeadwiseError(
            f"{self.where}: {cause}; write comparisons such as (5;%a%) > (5;%b%), joined by & or |"
        )
