"""An abort in a real Jupyter kernel."""

import select
import subprocess
import sys
import textwrap

import psutil
import pytest
from jupyter_client.manager import start_new_kernel

from stallguard.cli.jobs import load_job
from stallguard.sensors.waits import thread_wait
from stallguard.watchdog.kill import interrupt
from support.jobs import environment, until


@pytest.fixture
def notebook(tmp_path, pager):
    settings = environment(tmp_path, STALLGUARD_TIMEOUT=3, STALLGUARD_ABORT_AFTER=3, STALLGUARD_NOTIFY=pager.url)
    manager, kernel = start_new_kernel(env=settings, cwd=tmp_path, startup_timeout=120)
    yield manager, kernel
    kernel.stop_channels()
    manager.shutdown_kernel(now=True)


def frozen_in(code):
    start = "import os, threading, time, stallguard\nweights = 41\nwith stallguard.watch() as guard:\n guard.step()\n"
    return start + textwrap.indent(code, " ")


@pytest.mark.parametrize(
    "freeze", ["threading.Event().wait()", pytest.param("os.system('sleep 9000')", marks=pytest.mark.slow)]
)
def test_a_frozen_cell_is_interrupted_and_the_variables_stay(notebook, tmp_path, pager, freeze):
    manager, kernel = notebook
    shown = []

    def run(code):
        return kernel.execute_interactive(code, output_hook=shown.append, timeout=120)["content"]

    run(frozen_in(freeze))
    until(lambda: not any(each.open for each in load_job([tmp_path / "record"]).incidents), "the freeze to end")
    assert run("assert weights == 41")["status"] == "ok" and manager.is_alive()
    assert "interrupting the cell" in str(shown)
    record = load_job([tmp_path / "record"])
    assert (record.outcome, [each.kind for each in record.incidents]) == ("running", ["freeze"])
    assert until(lambda: pager.pages, "a page")[0]["event"] == "alert"


TAKES_SIGNALS = """
import signal, threading
def change_mask():  # as a thread does whenever it starts another
    global waits
    while True:
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        signal.pthread_sigmask(signal.SIG_SETMASK, [signal.SIGUSR1])
        if waits:
            waits = False
            print(flush=True)
signal.signal(signal.SIGINT, signal.default_int_handler)
waits, lock = False, threading.Lock()
lock.acquire()
threading.Thread(target=change_mask, daemon=True).start()
while True:
    try:
        waits = True
        lock.acquire()
    except KeyboardInterrupt:
        pass
"""


def test_no_other_thread_takes_the_interrupt_from_the_cell():
    def cell_waits():
        wait = thread_wait(kernel.pid, kernel.pid, "S", {}, {}, is_native=False)
        return wait and wait.endless

    with psutil.Popen([sys.executable, "-c", TAKES_SIGNALS], stdout=subprocess.PIPE) as kernel:
        try:
            for _ in range(40):
                assert select.select([kernel.stdout], [], [], 30)[0] and kernel.stdout.readline()
                until(cell_waits, "the cell to wait")
                interrupt(kernel)
        finally:
            kernel.kill()


@pytest.mark.slow
def test_a_kernel_that_an_interrupt_does_not_free_is_killed(notebook, tmp_path):
    manager, kernel = notebook
    deaf = "import signal\nsignal.signal(signal.SIGINT, lambda *_: open('interrupted', 'w'))\nthreading.Event().wait()"
    kernel.execute(frozen_in(deaf))
    until(lambda: not manager.is_alive(), "the kernel to be killed", 120)
    assert (tmp_path / "interrupted").exists()
    assert load_job([tmp_path / "record"]).outcome == "aborted"
