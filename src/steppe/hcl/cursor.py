"""A parser's place in a list of tokens."""

import contextlib
from collections.abc import Iterator

from steppe.hcl.lexer import COMMENT, END, NAME, NEWLINE, Token
from steppe.hcl.limits import MAX_NESTING
from steppe.hcl.source import HclError, Source, Span, quoted


class Cursor:
    def __init__(self, source: Source, tokens: list[Token]) -> None:
        self.source = source
        self._tokens = [token for token in tokens if token.kind != COMMENT]
        self._at = 0
        self._taken = self._tokens[0]
        self._sees_newlines = [True]

    def peek(self) -> Token:
        if not self._sees_newlines[-1]:
            self.skip_newlines()
        return self._tokens[self._at]

    def skip_newlines(self) -> None:
        while self._tokens[self._at].kind == NEWLINE:
            self._at += 1

    def take(self) -> Token:
        self._taken = self.peek()
        if self._taken.kind != END:
            self._at += 1
        return self._taken

    def accept(self, kind: str) -> bool:
        found = self.peek().kind == kind
        if found:
            self.take()
        return found

    def accept_word(self, word: str) -> bool:
        return self.peek().text == word and self.accept(NAME)

    def expect(self, kind: str, wanted: str) -> Token:
        if self.peek().kind != kind:
            raise self.unexpected(wanted)
        return self.take()

    def unexpected(self, wanted: str, advice: str = "") -> HclError:
        token = self.peek()
        found = {END: "the end of the file", NEWLINE: "the end of the line"}.get(token.kind)
        found = found or ("a quote" if token.text == '"' else quoted(token.text))
        return self.span(token).error(f"Expected {wanted}, but found {found}. {advice}".rstrip())

    def span(self, token: Token) -> Span:
        return Span(self.source, token.start, token.end)

    def since(self, start: int) -> Span:
        """From an offset to the end of the last token taken."""
        return Span(self.source, start, self._taken.end)

    @contextlib.contextmanager
    def nested(self, *, sees_newlines: bool | None = None) -> Iterator[None]:
        """Goes one level down. Line breaks matter in bodies and objects, and not inside other brackets."""
        if len(self._sees_newlines) > MAX_NESTING:
            raise self.span(self._taken).error(f"This is nested deeper than the limit of {MAX_NESTING} levels.")
        self._sees_newlines.append(self._sees_newlines[-1] if sees_newlines is None else sees_newlines)
        yield
        self._sees_newlines.pop()
