"""What the benchmarks share: launching a job under each tool, and printing tables."""

import contextlib
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.jobs import Job, free_port  # noqa: E402

PEERS = ("traceml", "nvrx")


@contextlib.contextmanager
def running(script, tool="stallguard", ranks=1, launcher_options=(), **env):
    """A script of jobs/ under the launcher that its tool needs. TOOL tells it which callback to add."""
    path, port = ROOT / "benchmarks/jobs" / script, free_port()
    command = [sys.executable]
    if tool == "traceml":
        command = ["traceml", "run", "--master-addr=127.0.0.1", "--aggregator-bind-host=127.0.0.1"]
        command += [f"--master-port={port}", f"--aggregator-port={free_port()}", "--no-save-training-output"]
    elif tool == "nvrx":
        command = ["ft_launcher", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
        command += ["--ft-enable-nic-monitor=false", "--max-restarts=0"]
    elif ranks > 1:
        command = ["torchrun", "--master-addr=127.0.0.1", f"--master-port={port}"]
    if len(command) > 1:
        command += [f"--nproc-per-node={ranks}", *launcher_options]
    with tempfile.TemporaryDirectory(prefix="stallguard-bench-") as folder:
        job = Job(Path(folder), path, command=command, env={"TOOL": tool, "STALLGUARD_STRICT": "", **env})
        try:
            yield job
        finally:
            job.kill()


def table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
