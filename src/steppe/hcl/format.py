"""Lays out HCL2 in its standard style. Only the spaces between tokens change."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from steppe.hcl import lexer
from steppe.hcl.lexer import COMMENT, NAME, NEWLINE, Token
from steppe.hcl.parser import parse_body
from steppe.hcl.source import read_source

_SEQUENCE_OPENERS = (lexer.INTERPOLATION, lexer.DIRECTIVE)
_DEPTH = dict.fromkeys(("{", "[", "(", *_SEQUENCE_OPENERS), 1) | dict.fromkeys(
    ("}", "]", ")", lexer.CLOSE_SEQUENCE), -1
)
_ENDS_A_VALUE = (NAME, lexer.NUMBER, lexer.CLOSE_QUOTE, lexer.CLOSE_SEQUENCE, COMMENT, "}", "]", ")")


@dataclass
class _Line:
    """Three cells. Those that start with "=", and trailing comments, line up with their neighbours'."""

    lead: str
    assignment: str
    comment: str
    ending: str


def format_source(source: bytes | str, filename: str) -> str:
    text = read_source(source, filename)
    parse_body(text)
    open_brackets: list[int] = []
    lines = [_line(tokens, ending, open_brackets) for tokens, ending in _split(lexer.tokenize(text))]
    for cell in ("assignment", "comment"):
        _align(lines, cell)
    return "".join(line.lead + line.ending for line in lines)


def _split(tokens: list[Token]) -> Iterator[tuple[list[Token], str]]:
    line: list[Token] = []
    for previous, token in itertools.pairwise([Token(NEWLINE, "", 0), *tokens]):
        if token.kind == lexer.END:
            yield line, " " * (token.start - previous.end)  # Nomad too leaves blanks at the very end.
        elif token.kind == NEWLINE:
            yield line, token.text
            line = []
        else:
            line.append(token)


def _net_brackets(tokens: list[Token]) -> int:
    return sum(_DEPTH.get(token.kind, 0) for token in tokens)


def _line(tokens: list[Token], ending: str, open_brackets: list[int]) -> _Line:
    indent = "  " * _indent(_net_brackets(tokens), open_brackets) if tokens else ""
    comment = ""
    if len(tokens) > 1 and tokens[-1].kind == COMMENT and not tokens[-1].text.startswith("/*"):
        comment = tokens.pop().text
    sign = next((position for position, token in enumerate(tokens) if token.kind == "="), 0)
    if not sign or _net_brackets(tokens[sign:]):
        sign = len(tokens)
    return _Line(indent + _spaced(tokens[:sign]), _spaced(tokens[sign:]), comment, ending)


def _indent(net: int, open_brackets: list[int]) -> int:
    """A line adds one level, however many brackets it opens."""
    if net > 0:
        open_brackets.append(net)
        return len(open_brackets) - 1
    while net < 0 and open_brackets:
        net += open_brackets.pop()
        if net > 0:
            open_brackets.append(net)
    return len(open_brackets)


def _spaced(tokens: list[Token]) -> str:
    pieces = []
    for position, token in enumerate(tokens):
        before = tokens[position - 2] if position > 1 else None
        pieces.append(
            f" {token.text}" if position and _space_between(before, tokens[position - 1], token) else token.text
        )
    return "".join(pieces)


def _space_between(before: Token | None, left: Token, right: Token) -> bool:
    if (left.kind, right.kind) == (NAME, "(") or "." in (left.kind, right.kind) or right.kind in (",", "..."):
        return False
    if left.kind == ",":
        return True
    if left.kind in (lexer.TEXT, lexer.OPEN_QUOTE, lexer.OPEN_HEREDOC):
        return False
    if right.kind in (lexer.TEXT, lexer.CLOSE_QUOTE, lexer.CLOSE_HEREDOC):
        return False
    if left.text == "in" and before is not None and before.kind == NAME:
        return True
    if right.kind == "[" and (left.kind in (NAME, lexer.NUMBER) or _DEPTH.get(left.kind) == -1):
        return False
    if left.kind in ("!", "-"):
        return left.kind == "-" and before is not None and before.kind in _ENDS_A_VALUE
    if left.kind == "{" or right.kind == "}":
        return (left.kind, right.kind) != ("{", "}")
    if (left.kind in _SEQUENCE_OPENERS and right.kind == "{") or (left.kind, right.kind) == ("}", lexer.CLOSE_SEQUENCE):
        return True
    if left.kind == lexer.CLOSE_SEQUENCE and right.kind in _SEQUENCE_OPENERS:
        return False
    return _DEPTH.get(left.kind) != 1 and _DEPTH.get(right.kind) != -1


def _align(lines: list[_Line], cell: str) -> None:
    """Moves a cell into the lead, at one column for each run of lines that have it."""
    for present, group in itertools.groupby(lines, lambda line: bool(getattr(line, cell))):
        run = list(group) if present else []
        width = max((len(line.lead) for line in run), default=0)
        for line in run:
            line.lead = f"{line.lead.ljust(width)} {getattr(line, cell)}"
