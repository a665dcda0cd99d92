"""The data-wait share in `report`, against a stopwatch in the script."""

import re

from common import running, table

SETUPS = [("Lightning", "torch"), ("Keras", "tensorflow"), ("Keras", "torch")]


def shares(framework, backend, wait):
    with running("stopwatch.py", FRAMEWORK=framework, KERAS_BACKEND=backend, WAIT=wait) as job:
        job.finish()
        budget = job.record().time.ranks[0]
        training = sum(seconds for activity, seconds in budget.items() if activity not in ("startup", "idle"))
        return float(re.search(r"stopwatch (\S+)", job.output)[1]), budget.get("data", 0.0) / training


if __name__ == "__main__":
    rows = []
    for framework, backend in SETUPS:
        for wait in (0.005, 0.04):
            true, told = shares(framework, backend, wait)
            rows.append([f"{framework} on {backend}", f"{true:.0%}", f"{told:.0%}", f"{100 * (told - true):+.1f}"])
    table("Data wait", ["", "Stopwatch", "StallGuard", "Points off"], rows)
