"""Finding the job that a verb is asked about."""

import os
import time
from collections.abc import Sequence
from pathlib import Path

from stallguard.cli import CommandError
from stallguard.model.job import Job
from stallguard.model.options import DEFAULT_DIRECTORY
from stallguard.record.reader import RecordError, find_job, read_job
from stallguard.sensors.procfs import is_alive

DIRECTORY_HELP = f"a job's folder, or the folder that holds jobs (default: $STALLGUARD_DIR or {DEFAULT_DIRECTORY})"
_LAST_RECORD_SECONDS = 6.0


def default_directory() -> Path:
    return Path(os.environ.get("STALLGUARD_DIR") or DEFAULT_DIRECTORY).expanduser()


def load_job(directories: Sequence[Path], *, details: bool = False) -> Job:
    deadline = time.monotonic() + _LAST_RECORD_SECONDS
    try:
        folders = [find_job(each) for each in directories or [default_directory()]]
        while True:
            job = read_job(folders, is_alive, details=details)
            # A job that has only just ended has a watchdog that is still writing down how.
            if time.monotonic() > deadline or not any(
                not each.retired and is_alive(each.process) is False and is_alive(each.watchdog) for each in job.ranks
            ):
                return job
            time.sleep(0.1)
    except RecordError as error:
        raise CommandError(str(error)) from None
