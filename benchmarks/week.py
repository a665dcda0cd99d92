"""The real watchdog loop through a week of simulated time, fed by a real heartbeat and made-up stack samples."""

import os
import random
import socket
import tempfile
import time
from pathlib import Path

now = [time.monotonic()]
time.monotonic, time.time = lambda: now[0], lambda: 1.7e9 + now[0]
os.fsync = lambda descriptor: None  # a week's syncs would take most of the run

import psutil  # noqa: E402
from common import table  # noqa: E402

from stallguard.model import contexts  # noqa: E402
from stallguard.model.beat import Facts, StackSample  # noqa: E402
from stallguard.model.options import Options  # noqa: E402
from stallguard.model.stacks import Frame  # noqa: E402
from stallguard.model.status import Identity  # noqa: E402
from stallguard.probe.progress import Progress  # noqa: E402
from stallguard.record import heartbeat, messages  # noqa: E402
from stallguard.watchdog.loop import Watchdog  # noqa: E402
from support.evidence import DEEP_STACK  # noqa: E402

TICK_SECONDS, STEPS_A_TICK, TICKS_AN_EPOCH = 4.0, 8, 500


def main(folder):
    descriptor, (ours, theirs) = heartbeat.memory_file("week"), socket.socketpair()
    progress, generator, process = Progress(descriptor), random.Random(0), psutil.Process()
    progress.publish(Facts(Options(directory=folder), Identity("week"), os.getpid(), announce=False))
    watchdog, probe = Watchdog(os.getpid(), descriptor, theirs.detach(), None), messages.Channel(ours)
    progress.fit_begins()
    ticks_a_day = int(86400 / TICK_SECONDS)
    for tick in range(7 * ticks_a_day):
        if tick % TICKS_AN_EPOCH == 0:
            progress.epoch_ends()
            progress.epoch_begins(tick // TICKS_AN_EPOCH, TICKS_AN_EPOCH * STEPS_A_TICK)
        for step in range(tick * STEPS_A_TICK, (tick + 1) * STEPS_A_TICK):
            progress.step_begins(step, step % (TICKS_AN_EPOCH * STEPS_A_TICK))
            now[0] += TICK_SECONDS / STEPS_A_TICK
            progress.step_ends()
        stacks = [(Frame("train.py", generator.randrange(2000), "forward"), *DEEP_STACK) for _ in range(4)]
        samples = tuple(StackSample(contexts.STEP, stack, 3, 1.0) for stack in stacks)
        watchdog._trainer.reports.append(messages.Samples(samples, ()))
        watchdog._tick()
        watchdog._disk._last.wait()
        probe.receive(0)
        if (tick + 1) % ticks_a_day == 0:
            size = sum(each.stat().st_size for each in Path(folder).rglob("*.json*"))
            held = [f"{process.memory_info().rss / 2**20:.1f}", process.num_threads(), process.num_fds()]
            yield [(tick + 1) // ticks_a_day, *held, f"{size / 1e6:.1f}", len(watchdog._ledger.incidents)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        header = ["Day", "MiB, simulation included", "Threads", "Descriptors", "Record (MB)", "Incidents"]
        table("A simulated week", header, list(main(scratch)))
