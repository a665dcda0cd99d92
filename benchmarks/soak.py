"""The watchdog's memory, CPU, threads and descriptors over a real healthy run, with and without W&B."""

import argparse
import time
from itertools import pairwise

from common import running, table

from support.wandb_server import WandbServer

SETTLING_SECONDS = 30


def reading(job):
    (watchdog,), trainer = job.watchdogs(), next(each for each in job.processes() if each.pid == job.process.pid)
    return {
        "at": time.monotonic(),
        "cpu": sum(watchdog.cpu_times()[:4]),
        "bytes": sum(each.stat().st_size for each in job.directory.rglob("*.jsonl")),
        "mib": f"{watchdog.memory_info().rss / 2**20:.1f}",
        "held": f"{watchdog.num_threads()} / {watchdog.num_fds()}",
        "trainer": f"{trainer.memory_info().rss / 2**20:.0f} / {trainer.num_threads()} / {trainer.num_fds()}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    minutes = parser.parse_args().minutes
    with (
        WandbServer() as server,
        running("steady.py") as plain,
        running("steady.py", WITH_WANDB=1, **server.env) as tracked,
    ):
        jobs = {"without": plain, "with": tracked}
        for job in jobs.values():
            job.wait_for_output("watching")
        readings = []
        for pause in (SETTLING_SECONDS, *[minutes * 20] * 3):
            time.sleep(pause)
            readings.append({name: reading(job) for name, job in jobs.items()})
        rows = []
        for name, job in jobs.items():
            for third, (before, after) in enumerate(pairwise(readings), 1):
                then, now = before[name], after[name]
                rate = {key: (now[key] - then[key]) / (now["at"] - then["at"]) for key in ("cpu", "bytes")}
                row = [name, f"{third * minutes / 3:.0f}", now["mib"], f"{rate['cpu']:.2%}", now["held"]]
                rows.append([*row, now["trainer"], f"{rate['bytes'] * 86400 / 1e6:.1f}"])
            print(f"{name} W&B: incidents {[each.cause.value for each in job.record().incidents]}")
    header = ["W&B", "Minute", "Watchdog MiB", "Of a core", "Threads / descriptors"]
    table("A real soak", [*header, "Trainer MiB / threads / descriptors", "Record, MB a day"], rows)
