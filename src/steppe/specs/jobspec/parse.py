"""Turns a jobspec into the job that the API takes, with no defaults filled in."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from steppe.errors import Invalid
from steppe.hcl.evaluator import Evaluator, located
from steppe.hcl.functions.library import Functions
from steppe.hcl.json_syntax import parse_either_syntax, with_blocks
from steppe.hcl.legacy import is_json, parse_legacy_source
from steppe.hcl.limits import MAX_NESTING, Budget
from steppe.hcl.schema import Decoder, check_labels, unsupported
from steppe.hcl.source import read_source
from steppe.hcl.syntax import Block, Body
from steppe.hcl.values import Value
from steppe.specs.jobspec.job import JOB
from steppe.specs.jobspec.variables import Inputs, resolve_locals, resolve_variables

_TOP_LEVEL = {"job": 1, "variable": 1, "variables": 0, "locals": 0}


def parse_jobspec(
    source: bytes | str,
    *,
    filename: str,
    variables: Mapping[str, str] = {},
    var_files: Sequence[tuple[str, str]] = (),
    environ: Mapping[str, str] = {},
    base_dir: Path | None = None,
    strict: bool = True,
) -> dict[str, Any]:
    """Reads no file unless it has a `base_dir`. Without `strict`, `var_files` may set undeclared variables."""
    body = with_blocks(parse_either_syntax(read_source(source, filename)), _TOP_LEVEL)
    block = _job_block(body)
    evaluator = Evaluator(Functions(base_dir), defers_unknown=True)
    inputs = Inputs(variables, var_files, environ, strict)
    scope: dict[str, Value] = {"var": resolve_variables(body.blocks, inputs, evaluator)}
    scope["local"] = resolve_locals(body.blocks, scope, evaluator)
    job = Decoder(evaluator).block(block, JOB, scope)
    try:
        Budget().weigh(job, max_depth=2 * MAX_NESTING)
    except Invalid as error:
        raise located(error, block.span, "Invalid job") from None
    return job


def _job_block(body: Body) -> Block:
    for attribute in body.attributes:
        if body.from_json and attribute.name in ("Job", "ID"):
            raise attribute.span.error("This is a job in the API's JSON, not a jobspec. Pass it with -json.")
        raise unsupported(attribute, _TOP_LEVEL)
    for block in body.blocks:
        if block.type not in _TOP_LEVEL:
            raise unsupported(block, _TOP_LEVEL)
        check_labels(block, _TOP_LEVEL[block.type])
    jobs = [block for block in body.blocks if block.type == "job"]
    if not jobs:
        raise body.span.error('Missing job block; a jobspec needs one, as in job "name" { ... }.')
    if jobs[1:]:
        raise jobs[1].span.error(f"Duplicate job block; a file holds one job, and another is at {jobs[0].span.place}.")
    return jobs[0]


def parse_json_job(source: bytes | str, filename: str = "job.json") -> dict[str, Any]:
    """Reads a job in the API's JSON, bare or under the key "Job"."""
    text = read_source(source, filename)
    if not is_json(text):
        raise Invalid(f"{filename}: a JSON job must be an object. For a jobspec in HCL, leave out -json.")
    document = parse_legacy_source(text).plain()
    job = next((value for key, value in document.items() if key.lower() == "job"), document)
    if not isinstance(job, dict) or not any(key.lower() == "id" and value for key, value in job.items()):
        raise Invalid(f'{filename}: the JSON job has no "ID". For a jobspec in HCL\'s JSON syntax, leave out -json.')
    return job
