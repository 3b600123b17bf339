"""Turning a template's text into its output. The template library is loaded with this module."""

import functools

from steppe.client.stores.reading import Reading
from steppe.client.templates.functions.library import template_functions
from steppe.client.templates.functions.text import to_bytes
from steppe.client.templates.live_env import LiveEnv
from steppe.client.templates.places import Places
from steppe.client.templates.scope import SCOPE, Scope
from steppe.errors import Invalid, SteppeError
from steppe.model.job.files import Template
from steppe.specs import gotemplate


@functools.lru_cache(maxsize=256)
def compile_template(text: str, left: str, right: str, strict: bool, denied: tuple[str, ...]) -> gotemplate.Template:
    # The library examines each function that it is given, so it gets only those that the text could name.
    named = {name: function for name, function in template_functions(denied).items() if name in text}
    return gotemplate.Template(text, functions=named, delimiters=(left or "{{", right or "}}"), strict_keys=strict)


def render(block: Template, text: str, reading: Reading, env: LiveEnv, places: Places) -> bytes | None:
    """None if `reading` then lacks something. An error counts only when nothing is missing."""
    denied = reading.settings.function_denylist
    compiled = compile_template(text, block.left_delim, block.right_delim, block.err_missing_key, denied)
    token = SCOPE.set(Scope(reading, env, places, block.err_missing_key, compiled.render_part))
    try:
        output = to_bytes(compiled.render())
    except (SteppeError, UnicodeError) as error:
        if reading.missing:
            return None
        reading.secrets.append([value for name, value in env.env.facts.items() if name.startswith("secret.")])
        raise Invalid(reading.redact(str(error))) from None
    finally:
        SCOPE.reset(token)
    return None if reading.missing else output
