"""How long the import takes, and how much later the first step comes."""

import random
import re
import subprocess
import sys
from statistics import median

from common import running, table

ROUNDS = 7


def import_seconds(statement):
    code = f"import time; began = time.perf_counter(); {statement}; print(time.perf_counter() - began)"
    return median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(ROUNDS))


def first_step(tool):
    with running("first_step.py", tool) as job:
        job.finish()
        return float(re.search(r"first step after (\S+)", job.output)[1])


if __name__ == "__main__":
    statements = ("import stallguard", "from stallguard import StallGuardCallback")
    rows = [[f"`{each}` in a bare Python", f"{import_seconds(each) * 1000:.0f}"] for each in statements]
    generator = random.Random(0)
    rounds = [{tool: first_step(tool) for tool in generator.sample(["empty", "stallguard"], 2)} for _ in range(ROUNDS)]
    delay = median(each["stallguard"] - each["empty"] for each in rounds)
    rows.append(["Delay of Lightning's first step, import included", f"{delay * 1000:.0f}"])
    table(f"Start-up, medians of {ROUNDS}", ["", "ms"], rows)
