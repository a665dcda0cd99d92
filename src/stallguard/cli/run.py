"""`stallguard run`"""

import argparse
import os
import signal
import sys

from stallguard.cli import CommandError
from stallguard.model.options import resolve_options
from stallguard.probe.script import BOOT_FOLDER


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "stallguard run -- COMMAND..."
    parser.add_argument(
        "command", nargs=argparse.REMAINDER, metavar="COMMAND", help="options come from STALLGUARD_* variables"
    )


def run(options: argparse.Namespace) -> int:
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise CommandError("name a command, as in `stallguard run -- python train.py`")
    try:
        directory = resolve_options(os.environ).directory
    except ValueError as error:
        raise CommandError(str(error)) from None
    path = os.pathsep.join(filter(None, [BOOT_FOLDER, os.environ.get("PYTHONPATH")]))
    for name in ("SIGPIPE", "SIGXFSZ"):  # Python ignores these, and the command would inherit that
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        # The command takes this process's place, so signals, stdin and the exit status are simply its own.
        os.execvpe(command[0], command, {**os.environ, "PYTHONPATH": path, "STALLGUARD_DIR": directory})
    except OSError as error:
        hint = f"; try `stallguard run -- python {command[0]}`" if command[0].endswith(".py") else ""
        print(f"stallguard run: cannot run {command[0]}: {error.strerror}{hint}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
