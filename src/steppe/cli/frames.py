"""Streams of JSON frames, in which the API sends logs and files."""

import base64
import json
from collections.abc import Iterable, Iterator

from steppe.transport import Unreachable

MAX_FRAME_BYTES = 16 << 20


def payloads(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """The data of each frame. Frames come back to back, cut anywhere, and an empty one is a heartbeat."""
    decoder, pending = json.JSONDecoder(), ""
    for chunk in chunks:
        # Only ASCII matters here, and Latin-1 cannot fail on a character that was cut in two.
        pending += chunk.decode("latin-1")
        while "}" in pending:
            pending = pending.lstrip()
            try:
                frame, end = decoder.raw_decode(pending)
            except ValueError:
                break
            pending = pending[end:]
            if frame.get("Data"):
                yield base64.b64decode(frame["Data"])
        if len(pending) > MAX_FRAME_BYTES:
            break
    if pending.strip():
        raise Unreachable(f"the stream ended with {pending.strip()[:200]!r}")
