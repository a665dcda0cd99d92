"""What each tool adds to a step of about a millisecond, in shuffled paired rounds."""

import argparse
import contextlib
import random
import tempfile
from multiprocessing.connection import Listener
from statistics import median, quantiles

from common import PEERS, running, table

OURS = ("none", "empty", "empty again", "stallguard")


def sitting(framework, tools, rounds, generator, times):
    """Each tool has a process of its own, and they take turns. Returns the size of each one's other processes."""
    with contextlib.ExitStack() as stack:
        driver = stack.enter_context(Listener(stack.enter_context(tempfile.TemporaryDirectory()) + "/driver"))
        workers, side_bytes = {}, {}
        for tool in generator.sample(tools, len(tools)):
            job = stack.enter_context(running("timed_fits.py", tool, FRAMEWORK=framework, DRIVER=driver.address))
            workers[tool] = driver.accept()
            pid = workers[tool].recv()
            side_bytes[tool] = sum(each.memory_info().rss for each in job.processes() if each.pid != pid)
        for number in range(rounds):
            for what in ("step", "hooks") if framework == "Lightning" and number % 4 == 0 else ("step",):
                for tool in generator.sample(tools, len(tools)):
                    workers[tool].send(what)
                    times.setdefault((tool, what), []).append(workers[tool].recv())
    return side_bytes


def compare(framework, tools, sittings, rounds):
    times, generator = {}, random.Random(0)
    for _ in range(sittings):  # fresh processes, since two identical ones differ by their memory layout
        side_bytes = sitting(framework, tools, rounds, generator, times)

    def paired(tool, other, what):
        return list(zip(times[tool, what], times[other, what], strict=True))

    rows = []
    for tool in tools:
        steps = paired(tool, "empty", "step")
        low, middle, high = (f"{each - 1:+.1%}" for each in quantiles(ours / theirs for ours, theirs in steps))
        row = [tool, f"{median(times[tool, 'step']) * 1e6:.0f}", f"{median(a - b for a, b in steps) * 1e6:+.0f}"]
        row += [f"{middle} ({low} to {high})", f"{side_bytes[tool] / 2**20:.0f}"]
        if framework == "Lightning":
            row.append(f"{median(a - b for a, b in paired(tool, 'none', 'hooks')) * 1e6:.1f}")
        rows.append(row)
    header = ["Callback", "Step (µs)", "Over empty (µs)", "Over empty (quartiles)", "Side processes (MiB)"]
    table(f"{framework}, {sittings * rounds} rounds", header + ["Hooks (µs)"] * (framework == "Lightning"), rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sittings", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=12, help="in each sitting")
    parser.add_argument("--only", choices=["Lightning", "Keras"])
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    for name, compared in {"Lightning": OURS if options.no_peers else OURS + PEERS, "Keras": OURS}.items():
        if options.only in (None, name):
            compare(name, compared, options.sittings, options.rounds)
