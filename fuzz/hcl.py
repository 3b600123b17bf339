"""Feeds random bytes to each HCL reader; any error but `Invalid` is a finding. Needs atheris.

python fuzz/hcl.py -max_total_time=600 -rss_limit_mb=1024 -timeout=30 CORPUS_FOLDER
"""

import contextlib
import logging
import sys

import atheris

with atheris.instrument_imports(include=["steppe"]):
    from steppe.errors import Invalid
    from steppe.hcl.format import format_source
    from steppe.hcl.functions.library import Functions
    from steppe.hcl.legacy import parse_legacy
    from steppe.specs.agent_settings import SettingsReader
    from steppe.specs.jobspec.parse import parse_jobspec
    from steppe.specs.volume_spec import parse_volume_spec

    len(Functions(None))  # Loads the functions' modules, so that they are instrumented too.

READERS = (
    lambda data: parse_jobspec(data, filename="fuzz"),
    lambda data: parse_jobspec(b'job "j" {\nname = jsonencode(' + data + b")\n}", filename="fuzz"),
    lambda data: format_source(data, "fuzz"),
    lambda data: parse_volume_spec(data, "fuzz"),
    lambda data: SettingsReader().read(parse_legacy(data, "fuzz")),
)


def read_all(data):
    for read in READERS:
        with contextlib.suppress(Invalid):
            read(data)


if __name__ == "__main__":
    logging.disable()
    atheris.Setup(sys.argv, read_all)
    atheris.Fuzz()
