"""Parses the native syntax of HCL2."""

from steppe.errors import Invalid
from steppe.hcl import lexer
from steppe.hcl.cursor import Cursor
from steppe.hcl.lexer import END, NAME, NEWLINE, NUMBER, Token, tokenize
from steppe.hcl.numbers import parse_number
from steppe.hcl.source import Source, quoted
from steppe.hcl.syntax import (
    Attribute,
    Block,
    Body,
    Call,
    Conditional,
    Expression,
    For,
    JsonString,
    Literal,
    ObjectLiteral,
    Operation,
    Parentheses,
    Reference,
    Splat,
    Step,
    Traversal,
    TupleLiteral,
    Unary,
)
from steppe.hcl.templates import parse_loop_names, parse_template, unescape
from steppe.hcl.values import normalized

_LEVELS = (("||",), ("&&",), ("==", "!="), ("<", "<=", ">", ">="), ("+", "-"), ("*", "/", "%"))
_OPERATORS = frozenset(operator for level in _LEVELS for operator in level)
_KEYWORDS = {"true": True, "false": False, "null": None}


def parse_body(source: Source) -> Body:
    return _Parser(source, tokenize(source)).body(None)


def parse_expression(source: Source) -> Expression:
    parser = _Parser(source, tokenize(source))
    with parser.nested(sees_newlines=False):
        expression = parser.expression()
        parser.expect(END, "the end of the expression")
    return expression


def parse_json_string(node: JsonString) -> Expression:
    """The template in a JSON string. Its errors show the string, since escapes shift positions in the file."""
    if "${" not in node.text and "%{" not in node.text:
        return Literal(normalized(node.text), node.span)
    source = Source(f"a string in {node.span.source.name}", node.text)
    parser = _Parser(source, tokenize(source, template=True))
    return parse_template(parser, Token(lexer.TEXT, "", 0), parser.expression)


class _Parser(Cursor):
    def body(self, opener: Token | None) -> Body:
        attributes: dict[str, Attribute] = {}
        blocks: list[Block] = []
        self.skip_newlines()
        while not self.accept("}" if opener else END):
            if opener and self.peek().kind == END:
                raise self.span(opener).error("Unclosed block; this brace has no closing one before the file ends.")
            name = self._item_name()
            if self.peek().kind != "=":
                blocks.append(self._block(name))
            elif earlier := attributes.get(name.text):
                raise self.span(name).error(f"The argument {quoted(name.text)} is already set at {earlier.span.place}.")
            else:
                attributes[name.text] = self._attribute(name)
            if self.peek().kind not in (NEWLINE, END):
                raise self.unexpected("the end of the line", "Each argument and block takes a line of its own.")
            self.skip_newlines()
        return Body(tuple(attributes.values()), tuple(blocks), self.span(opener or Token(END, "", 0)))

    def _item_name(self) -> Token:
        if self.peek().kind == lexer.OPEN_QUOTE:
            advice = 'Names in a block cannot be quoted; for such keys, write an object: name = { "a.b" = 1 }'
            raise self.unexpected("an argument or a block", advice)
        return self.expect(NAME, "an argument or a block")

    def _attribute(self, name: Token) -> Attribute:
        self.take()
        return Attribute(name.text, self.expression(), self.span(name))

    def _block(self, name: Token) -> Block:
        labels = []
        while self.peek().kind in (NAME, lexer.OPEN_QUOTE):
            labels.append(self._label())
        opener = self.expect("{", f'"=" or "{{" on the line of {quoted(name.text)}')
        with self.nested(sees_newlines=True):
            body = self.body(opener) if self.peek().kind in (NEWLINE, END, "}") else self._one_line_body(opener)
        return Block(name.text, tuple(labels), body, self.span(name))

    def _label(self) -> str:
        if (token := self.take()).kind == NAME:
            return token.text
        text = unescape(self.take(), self) if self.peek().kind == lexer.TEXT else ""
        if not self.accept(lexer.CLOSE_QUOTE):
            raise self.unexpected("a closing quote", 'A label cannot interpolate; use a "dynamic" block for that.')
        return text

    def _one_line_body(self, opener: Token) -> Body:
        advice = "A block on one line can hold only one argument."
        name = self._item_name()
        if self.peek().kind != "=":
            raise self.unexpected('"="', advice)
        attribute = self._attribute(name)
        if not self.accept("}"):
            raise self.unexpected("a closing brace", advice)
        return Body((attribute,), (), self.span(opener))

    def expression(self) -> Expression:
        terms = [("", self._operand())]
        while self.peek().kind in _OPERATORS:
            terms.append((self.take().kind, self._operand()))
        condition = _by_precedence(terms, 0)
        if not self.accept("?"):
            return condition
        with self.nested():
            if_true = self.expression()
            self.expect(":", 'a colon and the result for "false"')
            if_false = self.expression()
        return Conditional(condition, if_true, if_false, condition.span.to(if_false.span))

    def _operand(self) -> Expression:
        first = self.peek()
        if first.kind in ("-", "!"):
            self.take()
            with self.nested():
                return Unary(first.kind, self._operand(), self.since(first.start))
        subject, steps = self._term(), self._steps()
        if isinstance(subject, Reference):
            subject = self._with_constant_steps(subject, steps)
            steps = steps[len(subject.path) :]
        return Traversal(subject, steps, self.since(first.start)) if steps else subject

    def _with_constant_steps(self, name: Reference, steps: tuple[Step | Splat, ...]) -> Reference:
        path = []
        for step in steps:
            if not isinstance(step, Step) or not isinstance(step.key, Literal):
                break
            path.append(step)
        span = name.span.to(path[-1].span) if path else name.span
        return Reference(name.root, tuple(path), f"${{{span.text}}}", span)

    def _steps(self) -> tuple[Step | Splat, ...]:
        steps: list[Step | Splat] = []
        dotted: list[Step] | None = None  # What follows `.*`, which reaches only over further dots.
        while (token := self.peek()).kind in (".", "["):
            self.take()
            if token.kind == "." and self.peek().kind != "*":
                (steps if dotted is None else dotted).append(self._dotted_step(token))
                continue
            if dotted is not None:
                steps.append(Splat(tuple(dotted), self.span(token)))
            dotted = [] if token.kind == "." and self.accept("*") else None
            if dotted is None:
                steps.append(self._bracketed_step(token))
        if dotted is not None:
            steps.append(Splat(tuple(dotted), self.span(token)))
        return tuple(steps)

    def _dotted_step(self, dot: Token) -> Step:
        token = self.peek()
        if token.kind == NAME:
            return Step(Literal(self.take().text, self.span(token)), self.since(dot.start))
        if token.kind != NUMBER or not token.text.isdigit():
            raise self.unexpected("an attribute name", "Write several indexes as [1][2].")
        return Step(self._number(), self.since(dot.start))

    def _bracketed_step(self, bracket: Token) -> Step | Splat:
        with self.nested(sees_newlines=False):
            key = None if self.accept("*") else self.expression()
            self.expect("]", "a closing bracket")
        if key is not None:
            return Step(key, self.since(bracket.start))
        with self.nested():
            return Splat(self._steps(), self.since(bracket.start))

    def _term(self) -> Expression:
        token = self.peek()
        if token.kind == NUMBER:
            return self._number()
        if token.kind not in (NAME, lexer.OPEN_QUOTE, lexer.OPEN_HEREDOC, "(", "[", "{"):
            raise self.unexpected("an expression")
        self.take()
        if token.kind == NAME:
            return self._named(token)
        if token.kind in (lexer.OPEN_QUOTE, lexer.OPEN_HEREDOC):
            return parse_template(self, token, self.expression)
        self.skip_newlines()
        loops = token.kind != "(" and self.accept_word("for")
        with self.nested(sees_newlines=token.kind == "{" and not loops):
            if loops:
                return self._for(token)
            if token.kind == "(":
                inner = self.expression()
                self.expect(")", "a closing parenthesis")
                return Parentheses(inner, self.since(token.start))
            return self._tuple(token) if token.kind == "[" else self._object(token)

    def _number(self) -> Literal:
        token = self.take()
        try:
            return Literal(parse_number(token.text), self.span(token))
        except Invalid as error:
            raise self.span(token).error(f"Invalid number; {error}.") from None

    def _named(self, name: Token) -> Expression:
        if not self.accept("("):
            if name.text in _KEYWORDS:
                return Literal(_KEYWORDS[name.text], self.span(name))
            return Reference(name.text, (), "", self.span(name))
        arguments, expands_last = [], False
        with self.nested(sees_newlines=False):
            while self.peek().kind != ")":
                arguments.append(self.expression())
                if (expands_last := self.accept("...")) or not self.accept(","):
                    break
            self.expect(")", "a comma or a closing parenthesis")
        return Call(name.text, tuple(arguments), expands_last, self.since(name.start))

    def _tuple(self, opener: Token) -> TupleLiteral:
        elements = []
        while self.peek().kind != "]":
            elements.append(self.expression())
            if not self.accept(","):
                break
        self.expect("]", "a comma or a closing bracket")
        return TupleLiteral(tuple(elements), self.since(opener.start))

    def _object(self, opener: Token) -> ObjectLiteral:
        pairs = []
        while not self.accept("}"):
            key = self._object_key()
            if not (self.accept("=") or self.accept(":")):
                raise self.unexpected('"=" after the key')
            pairs.append((key, self.expression()))
            if not self.accept(",") and self.peek().kind not in (NEWLINE, "}"):
                raise self.unexpected("a comma, a line break or a closing brace")
            self.skip_newlines()
        return ObjectLiteral(tuple(pairs), self.since(opener.start))

    def _object_key(self) -> Expression:
        first, key = self.peek(), self.expression()
        if first.kind == NAME and key.span.end == first.end:
            return Literal(normalized(first.text), key.span)
        if isinstance(key, Reference):
            raise key.span.error("Ambiguous key; quote it to use it as text, or put it in parentheses for its value.")
        return key

    def _for(self, opener: Token) -> For:
        names, collection = parse_loop_names(self), self.expression()
        self.expect(":", "a colon after the collection")
        key = None
        if opener.kind == "{":
            key = self.expression()
            self.expect("=>", '"=>" after the key')
        value = self.expression()
        groups = key is not None and self.accept("...")
        condition = self.expression() if self.accept_word("if") else None
        self.expect("]" if key is None else "}", 'the end of the "for" expression')
        return For(*names, collection, key, value, groups, condition, self.since(opener.start))


def _by_precedence(terms: list[tuple[str, Expression]], level: int) -> Expression:
    """Groups operands, each given with the operator before it."""
    if len(terms) == 1:
        return terms[0][1]
    groups = [[terms[0]]]
    for term in terms[1:]:
        if term[0] in _LEVELS[level]:
            groups.append([])
        groups[-1].append(term)
    first = _by_precedence(groups[0], level + 1)
    rest = tuple((group[0][0], _by_precedence(group, level + 1)) for group in groups[1:])
    return Operation(first, rest, first.span.to(rest[-1][1].span)) if rest else first
