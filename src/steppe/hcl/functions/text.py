"""Functions on strings. Lengths and positions count characters as a reader sees them."""

import re
import unicodedata
from typing import Any

from steppe.errors import Invalid
from steppe.hcl.functions.signature import Library
from steppe.hcl.limits import LimitExceeded, check_element_count, check_text_length
from steppe.hcl.values import List, Value, to_integer, to_string, to_strings

FUNCTIONS = Library()
_JOINER = "\u200d"
_WORD_START = re.compile(r"(?:^|(?<=[^\w\x80-\U0010ffff])|(?<=\s))\w")
_GROUP_REFERENCE = re.compile(r"\$(?:(\$)|\{(\w+)\}|(\w+))")
_MAX_PATTERN_LENGTH = 1000
_MAX_SEARCHED = 50_000_000


def graphemes(text: str) -> list[str]:
    """Keeps together CRLF, letters with their marks, flags, and emoji with their modifiers."""
    if text.isascii() and "\r\n" not in text:
        return list(text)
    starts = [0]
    for position in range(1, len(text)):
        previous, char = text[position - 1], text[position]
        extends = unicodedata.category(char)[0] == "M" or char == _JOINER or "\U0001f3fb" <= char <= "\U0001f3ff"
        ends_flag = position - starts[-1] == 1 and all(
            "\U0001f1e6" <= half <= "\U0001f1ff" for half in (previous, char)
        )
        if not (extends or ends_flag or (previous == _JOINER and char > "\u2000") or previous + char == "\r\n"):
            starts.append(position)
    return [text[start:end] for start, end in zip(starts, [*starts[1:], len(text)], strict=True)]


def _one_for_one(char: str, changed: str) -> str:
    """Case never changes a string's length here: "ß" stays as it is."""
    return changed if len(changed) == 1 else char


FUNCTIONS.define("chomp", to_string)(lambda text: text.rstrip("\r\n"))
FUNCTIONS.define("lower", to_string, rate=4)(lambda text: "".join(char.lower()[0] for char in text))
FUNCTIONS.define("upper", to_string, rate=4)(lambda text: "".join(_one_for_one(char, char.upper()) for char in text))
FUNCTIONS.define("strlen", to_string, rate=8)(lambda text: len(graphemes(text)))
FUNCTIONS.define("strrev", to_string, rate=8)(lambda text: "".join(reversed(graphemes(text))))
FUNCTIONS.define("trimprefix", to_string, to_string)(str.removeprefix)
FUNCTIONS.define("trimsuffix", to_string, to_string)(str.removesuffix)
FUNCTIONS.define("trimspace", to_string)(str.strip)


@FUNCTIONS.define("trim", to_string, to_string, rate=4)
def _trim(text: str, characters: str) -> Value:
    unwanted = set(characters)
    kept = [position for position, char in enumerate(text) if char not in unwanted]
    return text[kept[0] : kept[-1] + 1] if kept else ""


@FUNCTIONS.define("title", to_string, rate=8)
def _title(text: str) -> Value:
    return _WORD_START.sub(lambda match: _one_for_one(match[0], match[0].title()), text)


@FUNCTIONS.define("indent", to_integer, to_string)
def _indent(spaces: int, text: str) -> Value:
    if spaces < 0:
        raise Invalid("the number of spaces must not be negative")
    check_text_length(len(text) + spaces * text.count("\n"))
    return text.replace("\n", "\n" + " " * spaces) if "\n" in text else text


@FUNCTIONS.define("join", to_string, to_strings, rest=to_strings)
def _join(separator: str, *lists: list[str]) -> Value:
    texts = [text for strings in lists for text in strings]
    check_text_length(len(separator) * len(texts))
    return separator.join(texts)


@FUNCTIONS.define("replace", to_string, to_string, to_string)
def _replace(text: str, old: str, new: str) -> Value:
    check_text_length(text.count(old) * len(new))
    return text.replace(old, new)


@FUNCTIONS.define("split", to_string, to_string)
def _split(separator: str, text: str) -> Value:
    check_element_count(text.count(separator))
    return List(text.split(separator) if separator else text)


@FUNCTIONS.define("substr", to_string, to_integer, to_integer, rate=8)
def _substr(text: str, offset: int, length: int) -> Value:
    rest = graphemes(text)[offset:]
    return "".join(rest if length < 0 else rest[:length])


@FUNCTIONS.define("regex_replace", to_string, to_string, to_string, price=2000, rate=200)
def _regex_replace(text: str, pattern: str, replacement: str) -> Value:
    pieces: list[str] = []
    length, done, previous_end = 0, 0, -1
    check_element_count(replacement.count("$") * (len(text) + 1) // 10)
    for count, match in enumerate(_compile(pattern).finditer(text)):
        # One search is linear, but each match starts another, which may read to the end.
        if count * len(text) > _MAX_SEARCHED:
            raise LimitExceeded(f"matches times the text's length are above the limit of {_MAX_SEARCHED:,}")
        # Unlike Python, Go finds no empty match right after another match.
        if match.end() > previous_end:
            pieces += text[done : match.start()], _expand(replacement, match)
            done, length = match.end(), length + len(pieces[-1])
            check_text_length(length)
        previous_end = match.end()
    return "".join(pieces) + text[done:]


def _compile(pattern: str) -> Any:
    import re2

    if len(pattern) > _MAX_PATTERN_LENGTH:
        raise Invalid(f"the pattern is longer than the limit of {_MAX_PATTERN_LENGTH} characters")
    options = re2.Options()
    options.log_errors, options.max_mem = False, 1 << 20
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        reason = error.args[0].decode(errors="replace") if isinstance(error.args[0], bytes) else error.args[0]
        raise Invalid(f"the pattern is not a regular expression: {reason}") from None


def _expand(replacement: str, match: Any) -> str:
    def group(reference: re.Match[str]) -> str:
        name = reference[2] or reference[3]
        if name is None:
            return "$"
        number = int(name) if name.isascii() and name.isdigit() and len(name) < 9 else match.re.groupindex.get(name)
        return "" if number is None or number > match.re.groups else match[number] or ""

    check_text_length(replacement.count("$") * (match.end() - match.start()))
    return _GROUP_REFERENCE.sub(group, replacement)
