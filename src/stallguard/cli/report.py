"""`stallguard report`"""

import argparse
from pathlib import Path

from stallguard.cli.jobs import DIRECTORY_HELP, load_job
from stallguard.outputs.console import WIDTH
from stallguard.outputs.data import as_json, job_data


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directories", nargs="*", type=Path, metavar="DIR", help=f"{DIRECTORY_HELP}; several are one job's nodes"
    )
    parser.add_argument("--json", action="store_true", help="print JSON for scripts")
    parser.add_argument("--html", type=Path, metavar="FILE", help="write one HTML file that works offline")


def run(options: argparse.Namespace) -> int:
    job = load_job(options.directories, details=options.html is not None)
    if options.html:
        from stallguard.outputs.html import render_report

        page = render_report(job)
        options.html.touch(mode=0o600)
        options.html.write_text(page, encoding="utf-8")
    if options.json:
        print(as_json(job_data(job)))
    elif options.html:
        print(f"Wrote {options.html}")
    else:
        from rich.console import Console

        from stallguard.outputs.terminal import report

        Console(width=WIDTH).print(report(job))
    return 0
