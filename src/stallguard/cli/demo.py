"""`stallguard demo`"""

import argparse
import importlib.resources
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from stallguard.cli import CommandError
from stallguard.cli.jobs import default_directory, load_job

_INTRODUCTION = """\
This trains a small Lightning model on scikit-learn's digits, with one line added:

    Trainer(callbacks=[StallGuardCallback(abort_after=22)])

At step 100 a DataLoader worker opens a file that never answers, as on a dead network mount.
StallGuard waits 20 s before it calls that a freeze.
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(options: argparse.Namespace) -> int:
    if missing := [name for name in ("lightning", "sklearn") if importlib.util.find_spec(name) is None]:
        raise CommandError(
            f"{' and '.join(missing)} cannot be imported. Install the `demo` extra of stallguard-ml "
            "(in a clone: pip install '.[demo]'), or: pip install lightning scikit-learn"
        )
    print(_INTRODUCTION, flush=True)
    directory = default_directory()
    # The user's own settings would change the story, and their pager has no need of it.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("STALLGUARD_")}
    with tempfile.TemporaryDirectory(prefix="stallguard-demo-") as folder:
        script = Path(folder, "train.py")  # outside site-packages, so that it counts as the user's code
        script.write_bytes((importlib.resources.files("stallguard.cli") / "demo_train.py.txt").read_bytes())
        done = subprocess.run(
            [sys.executable, script], env={**environment, "STALLGUARD_DIR": str(directory)}, check=False
        )
    job = load_job([directory])
    if job.outcome != "aborted":
        raise CommandError(
            f"the demo's job ended as {job.outcome}, with status {done.returncode}. Try `stallguard doctor`."
        )
    print(
        "\nThe job failed instead of hanging, and left no process behind. To see it all again:\n\n    "
        f"stallguard report {directory}"
    )
    return 0
