"""What each tool says about a freeze of rank 1, and about a healthy pause. Their last words are printed too."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

from common import ROOT, running, table

WATCH_SECONDS = 60
FAULTS = {
    "socket in a worker": "network|socket|recv",
    "GIL held": "GIL|regular expression",
    "barrier on one rank": "barrier",
    "healthy: a 45 s export": None,
}
SETUPS = {
    "StallGuard": ("stallguard", ()),
    "traceml-ai": ("traceml", ()),
    "nvidia-resiliency-ext": ("nvrx", ()),
    "nvidia-resiliency-ext, 20 s timeout": ("nvrx", ("--ft-rank-heartbeat-timeout=20",)),
}
ALARM = re.compile(r"frozen|heartbeat.*(waited|timeout)|Did not get|\bhang|\bhung|\bstall(ed)?\b|stuck", re.I)


def trial(setup, fault):
    tool, options = SETUPS[setup]
    with running("faults.py", tool, 2, options, FAULT=fault) as job:
        job.wait_for((job.folder / "began").exists, "the fault")
        began, before = time.monotonic(), len(job.output)
        while not ALARM.search(job.output, before) and time.monotonic() - began < WATCH_SECONDS:
            time.sleep(0.2)
        after = time.monotonic() - began
        if not ALARM.search(job.output, before):
            return [setup, fault, f"not in {WATCH_SECONDS} s" if FAULTS[fault] else "no alarm", "", "", ""]
        time.sleep(10)
        said = job.output[before:]
    print(f"\n--- {setup}, {fault}\n{said[-2500:]}")
    if not FAULTS[fault]:
        return [setup, fault, f"false alarm after {after:.0f} s", "", "", ""]
    source = (ROOT / "benchmarks/jobs/faults.py").read_text().splitlines()
    line = next(number for number, text in enumerate(source, 1) if text.endswith(f"# {fault}"))
    first_named = re.search(r"rank\W{0,8}(\d)", said[ALARM.search(said).start() :], re.I)
    right = [
        re.search(FAULTS[fault], said),
        first_named and first_named[1] == "1",
        re.search(rf'faults\.py(:|", line ){line}\b', said),
    ]
    return [setup, fault, f"{after:.0f} s", *("yes" if each else "no" for each in right)]


if __name__ == "__main__":
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda pair: trial(*pair), [(setup, fault) for setup in SETUPS for fault in FAULTS]))
    table("Freezes", ["Tool", "Fault", "Noticed", "Right cause", "Right rank", "Right line"], rows)
