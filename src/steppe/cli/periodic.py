"""When a periodic job is next due."""

import time

from steppe.cli import text
from steppe.cli.command import Call
from steppe.transport import Document


def next_launch(job: Document) -> str:
    """The time in words, or "" for never."""
    from steppe.specs.cron import next_launch_ns
    from steppe.specs.job.decode import decode_job

    periodic = decode_job({"ID": job["ID"], "Type": "batch", "Periodic": job["Periodic"]}).periodic
    launch = next_launch_ns(periodic, time.time_ns()) if periodic and periodic.enabled else None
    return text.upcoming(launch) if launch else ""


def announce(call: Call, job: Document) -> None:
    if job.get("Periodic") and not job.get("ParameterizedJob") and (launch := next_launch(job)):
        call.out.say(f"Approximate next launch time: {launch}")
