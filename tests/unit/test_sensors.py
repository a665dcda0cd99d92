"""Sensors, and the places that use another library's private parts."""

import gc
import json
import os
import socket
import subprocess
import sys
import types

import psutil
import pytest

from stallguard.ipc import heartbeat
from stallguard.ipc.file_names import file_name
from stallguard.model.known_frames import is_users
from stallguard.probe import queues
from stallguard.probe.bytecode import loop_lines
from stallguard.probe.identity import job_identity
from stallguard.probe.link import may_name_tracer
from stallguard.probe.progress import Progress
from stallguard.probe.sampler import CollectionTimer
from stallguard.probe.torch import torch_distributed
from stallguard.probe.torch.device_marks import DeviceMarker
from stallguard.probe.torch.flight_recorder import FlightRecorder
from stallguard.sensors import host, procfs
from stallguard.sensors.processes import describe
from stallguard.sensors.sockets import connections
from stallguard.trackers.wandb import Finder
from stallguard.trackers.wandb.core import UnsupportedWandbError, WandbCore
from stallguard.trackers.wandb.settings import WandbRun
from stallguard.watchdog.kill import kill_tree
from support.jobs import until

READ_GPU = """
import msgspec, os, pathlib, sys
from stallguard.sensors.gpu import GpuSensor
sensor = GpuSensor.open(4242)
first = sensor.read(sys.argv[1])
for name in sys.argv[2:]:
    pathlib.Path(os.environ["TEST_GPU"], name).write_text("79")
print(msgspec.json.encode([first, sensor.read(sys.argv[1])]).decode())
"""


def read_gpu(gpu, *arguments, **env):
    command = [sys.executable, "-c", READ_GPU, *arguments]
    return json.loads(subprocess.check_output(command, env={**os.environ, **gpu.env, **env}))


def test_a_gpu_is_found_by_uuid_or_by_process_and_never_guessed(gpu):
    assert read_gpu(gpu, "") == [None, None]
    by_uuid = read_gpu(gpu, "ours")[0]
    assert {"throttles": [], **by_uuid} == {
        "index": 1, "name": "Stand-in 2", "busy_percent": 97, "memory_used": 30 * 2**30, "memory_total": 40 * 2**30,
        "watts": 280, "watts_limit": 300, "celsius": 70, "slowdown_celsius": 93, "shutdown_celsius": 98, "mhz": 1950,
        "mhz_max": 2000, "throttles": [], "processes": 0, "memory_busy_percent": 40,
    }  # fmt: skip
    gpu.reads(pid=4242)
    assert read_gpu(gpu, "")[0] == {**by_uuid, "processes": 1}


def test_a_mig_slice_has_its_own_memory_and_its_boards_heat(gpu):
    gpu.reads(memory_celsius=80, reasons=0x44)
    reading = read_gpu(gpu, "ours", CUDA_VISIBLE_DEVICES="MIG-slice")[0]
    assert (reading["memory_total"], reading["celsius"], reading["memory_celsius"]) == (10 * 2**30, 70, 80)
    assert reading["throttles"] == ["power_cap", "thermal"]
    assert "busy_percent" not in reading


def test_xids_new_ecc_errors_and_a_lost_gpu(gpu):
    later = read_gpu(gpu, "ours", "xid", "ecc")[1]
    assert (later["xids"], later["ecc_errors"]) == ([79], 76)
    assert read_gpu(gpu, "ours", "lost")[1]["lost"]


@pytest.mark.parametrize(
    "contents",
    [
        {
            "memory.max": "1000",
            "memory.current": "700",
            "memory.stat": "inactive_file 100",
            "memory.events": "oom_kill 2",
            "cpu.max": "50000 100000",
            "cpu.stat": "throttled_usec 3000000",
        },
        {
            "memory.limit_in_bytes": "1000",
            "memory.usage_in_bytes": "700",
            "memory.stat": "total_inactive_file 100",
            "memory.oom_control": "oom_kill 2",
            "cpu.cfs_quota_us": "50000",
            "cpu.cfs_period_us": "100000",
            "cpu.stat": "throttled_time 3000000000",
        },
    ],
)
def test_both_versions_of_cgroups(tmp_path, monkeypatch, contents):
    for name, content in contents.items():
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(procfs, "cgroup_folders", lambda pid, controller: [str(tmp_path)])
    reading = host.HostSensor(psutil.Process()).read(0)
    assert (reading.memory_left, reading.oom_kills, reading.cores, reading.throttled_seconds) == (400, 2, 0.5, 3)


def test_a_connections_peer_and_bytes():
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as client:
        with server.accept()[0] as accepted:
            accepted.sendall(bytes(5000))
            client.recv(5000, socket.MSG_WAITALL)
            connection = connections()[procfs.link("self", "fd", client.fileno())]
        assert connection.peer == f"127.0.0.1:{server.getsockname()[1]}"
        assert 5000 <= connection.bytes_moved <= 5002


def test_an_abort_does_not_signal_a_reused_pid():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as stranger:
        earlier_owner = psutil.Process(stranger.pid)
        earlier_owner._ident = (stranger.pid, 1.0)  # the same pid, started at another time
        kill_tree(earlier_owner)
        assert psutil.Process(stranger.pid).status() != psutil.STATUS_STOPPED
    assert stranger.returncode == 0


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="this kernel keeps no count")
def test_a_threads_wait_for_a_core_is_measured():
    rivals = [psutil.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(4)]
    try:
        for each in rivals:
            each.cpu_affinity([min(os.sched_getaffinity(0))])

        def waits_more_than_it_runs():
            (thread,) = describe(rivals[0], (), {}).threads
            return thread.queued_seconds > 2 * thread.cpu_seconds > 0

        assert until(waits_more_than_it_runs, "a wait for the core", 60)
    finally:
        for each in rivals:
            each.kill()
            each.wait()


def test_collections_are_timed_with_no_python_code_in_the_callback():
    timer, calls = CollectionTimer(), []
    ours = [timer._callback]
    others, gc.callbacks[:] = gc.callbacks[:], ours
    sys.setprofile(lambda frame, event, argument: calls.append((event, frame.f_code.co_filename)))
    gc.collect()
    sys.setprofile(None)
    gc.callbacks[:] = others
    timer.close()
    assert timer.take() > 0
    assert not [each for each in calls if "sampler" in each[1]]


@pytest.mark.parametrize(
    ("file", "users"),
    [
        ("/home/me/train.py", True), ("utils/data.py", True), ("/tmp/ipykernel_1/2.py", True), (r"C:\me\lib.py", True),
        ("/e/lib/python3.11/site-packages/torch/nn/module.py", False), ("/usr/lib/python3.12/queue.py", False),
        ("torch/hub.py", False), ("<frozen runpy>", False), ("/e/bin/torchrun", False),
    ],
)  # fmt: skip
def test_whose_code_it_is(file, users):
    assert is_users(file) is users


def test_a_library_installed_with_target_or_cloned_is_not_the_users(tmp_path, monkeypatch):
    for path in ("einops/ops.py", "einops-1.dist-info/RECORD", "torch/__init__.py", "datasets/__init__.py"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text("einops/ops.py,,")
    monkeypatch.syspath_prepend(tmp_path)
    names = [file_name(str(tmp_path / each)) for each in ("einops/ops.py", "torch/__init__.py", "datasets/__init__.py")]
    assert [is_users(each) for each in names] == [False, False, True]
    assert all(map(os.path.exists, names))


def test_the_tracer_that_mpi_has_named_is_left_standing(tmp_path):
    (tmp_path / "scope").write_text("1\n")
    for library, allowed in (("/lib/libc.so.6", True), ("/lib/libopen-pal.so.40", False)):
        (tmp_path / "maps").write_text(f"7f-8f r-xp 0 0:0 1 {library}\n")
        assert may_name_tracer(tmp_path / "scope", tmp_path / "maps") is allowed


def test_an_absurd_world_size_is_refused(capfd):
    assert job_identity({"RANK": "0", "WORLD_SIZE": "99999999"}) is None
    assert "world size over 100,000" in capfd.readouterr().err


SLURM = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}


def test_slurm_tasks_are_one_job_only_if_they_train_together():
    assert job_identity(SLURM) is None
    first, requeued = job_identity(SLURM, (0, 4)), job_identity({**SLURM, "SLURM_RESTART_COUNT": "1"}, (0, 4))
    assert (first.rank, first.world_size, requeued.job, requeued.restarts) == (3, 4, first.job, 1)
    assert job_identity({**SLURM, "SLURM_STEP_ID": "1"}, (0, 4)).job != first.job


def test_a_tensorflow_cluster():
    config = {"cluster": {"chief": ["a:1"], "worker": ["b:1", "c:1"]}, "task": {"type": "worker", "index": 1}}
    identity = job_identity({"TF_CONFIG": json.dumps(config)})
    assert (identity.rank, identity.world_size) == (2, 3)


def test_a_torch_whose_private_parts_have_changed(monkeypatch):
    for name in ("torch.distributed.distributed_c10d", "torch._C._distributed_c10d", "torch.cuda"):
        monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    assert (torch_distributed.store_address(), FlightRecorder().recent_collectives((), in_collective=True)) == (
        None,
        (),
    )
    assert DeviceMarker.once_started(Progress().cells, print) is None


def test_a_queue_whose_owner_has_changed_costs_only_its_own_reading():
    sources = [lambda: queues.checkpoint_queue(object()), lambda: queues.custom_queue("mine", [1, 2])]
    assert [(each.name, each.depth) for each in queues.read_queues(sources) if each.source != "stdout"][-1] == (
        "mine",
        2,
    )


def test_a_wandb_that_has_changed(monkeypatch):
    pytest.importorskip("wandb")
    with pytest.raises(UnsupportedWandbError):
        WandbCore(WandbRun("9-1-carrier-pigeon", "id", "files"))
    monkeypatch.setitem(sys.modules, "wandb", types.SimpleNamespace(run=type("Run", (), {})()))
    assert Finder().find([], dict) is None


def test_a_python_without_memfd_create_still_names_its_files(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    descriptor = heartbeat.memory_file(heartbeat.STACKS_NAME)
    target = os.readlink(f"/proc/self/fd/{descriptor}")
    os.close(descriptor)
    assert heartbeat.STACKS_NAME in target and target.endswith("(deleted)")


@pytest.mark.parametrize(
    ("source", "last"),
    [
        ("for _ in data:\n    step()\n    log()", 4),
        ("while True:\n    step()\n    if done():\n        break\n    log()", 6),
        ("while going():\n    step()\n    log()", 4),
        ("while going():\n    try: step()\n    except OSError:\n        log()", 5),
        ("if going():\n    try: step()\n    except OSError:\n        log()\n    log()", None),
    ],
)
def test_the_loop_around_a_step_is_found_in_the_bytecode(source, last):
    found = loop_lines(compile(f"begin()\n{source}\nend()", "train.py", "exec"), 3)
    assert (found and found[-1]) == last


def test_the_watchdog_does_not_load_openssl():
    code = "import sys, stallguard.watchdog.loop; print('_hashlib' in sys.modules, '_blake2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["False", "True"]
