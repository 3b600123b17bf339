"""Go templates, for `-t` and for tasks' templates. This is the only module that knows the library behind them.

A template sees plain data (dicts, lists, strings, numbers) and the functions that it is given. It can reach no
attribute or method of a Python object, and its output, loops, nesting and calls are bounded.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping

import gotpl

from steppe.errors import Invalid, SteppeError

Functions = Mapping[str, Callable[..., object]]

MAX_SOURCE_CHARS = 1 << 20
_BUDGET = gotpl.ExecutionBudget(
    max_output_chars=64 << 20, max_iterations=1_000_000, max_template_depth=100, max_function_calls=1_000_000
)


class TemplateError(Invalid):
    """A template cannot be parsed or rendered."""


class Template:
    """A parsed template. `attributes` and `methods` name those that it may use on objects in its data."""

    def __init__(
        self,
        source: str,
        *,
        name: str = "template",
        functions: Functions | None = None,
        delimiters: tuple[str, str] = ("{{", "}}"),
        strict_keys: bool = False,
        attributes: Iterable[str] = (),
        methods: Iterable[str] = (),
    ) -> None:
        sandbox = gotpl.SandboxPolicy(
            allow_functions=functions or (),
            allow_attributes=attributes,
            allow_methods=methods,
            allow_custom_lookup=True,  # For the values in `govalues`.
            max_template_chars=MAX_SOURCE_CHARS,
            default_budget=_BUDGET,
        )
        try:
            self._parsed = gotpl.Template(
                _bracket_chained_calls(source, delimiters, functions or {}),
                name=name,
                delimiters=delimiters,
                functions=functions,
                missing_key="error" if strict_keys else "default",
                sandbox=sandbox,
                budget=_BUDGET,
            )
        except gotpl.TemplateError as error:
            raise TemplateError(f"Invalid template: {error}") from error
        except RecursionError as error:
            raise TemplateError(f"Invalid template: {name} is nested too deeply") from error

    def render(self, data: object = None) -> str:
        """A `SteppeError` from one of the functions passes through as it is."""
        return self.render_part(self._parsed.name, data)

    def render_part(self, name: str, data: object = None) -> str:
        """Renders what the text has defined under `name`."""
        try:
            return self._parsed.render_template(name, data)
        except (gotpl.TemplateError, RecursionError, MemoryError) as error:
            if isinstance(error.__cause__, SteppeError):
                raise error.__cause__ from None
            raise TemplateError(f"Cannot render the template: {error}") from error


def _bracket_chained_calls(source: str, delimiters: tuple[str, str], functions: Functions) -> str:
    """Go reads `scratch.Get` as a field of the function's result. The library reads that only as `(scratch).Get`."""
    left, right = delimiters
    skipped = r""""(?:[^"\\]|\\.)*"?|'(?:[^'\\]|\\.)*'?|`[^`]*`?|/\*.*?(?:\*/|\Z)|[$.]\w*"""
    token = re.compile(rf"(?P<end>{re.escape(right)})|{skipped}|(?P<name>\w+)(?=\.[^\W\d])|\w+", re.DOTALL)
    pieces, done, position = list[str](), 0, 0
    while len(source) <= MAX_SOURCE_CHARS and (position := source.find(left, position)) >= 0:
        position += len(left)
        for found in token.finditer(source, position):
            position = found.end()
            if found["end"]:
                break
            if found["name"] in functions:
                pieces += source[done : found.start()], f"({found[0]})"
                done = position
    return "".join(pieces) + source[done:]


@functools.cache
def general_functions() -> Functions:
    """Sprig's functions, but for those that read the environment or use the network."""
    from gotpl.funcs.sprig import text_func_map

    return {name: each for name, each in text_func_map().items() if name not in ("env", "expandenv", "getHostByName")}


def render(source: str, data: object, *, functions: Functions | None = None) -> str:
    return Template(source, functions=functions).render(data)
