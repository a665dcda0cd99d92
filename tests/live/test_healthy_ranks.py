"""Jobs of several ranks that stand still for a good reason, and must not be called frozen."""

import pytest

from support.ranks import in_folders, script, torchrun

pytestmark = pytest.mark.healthy

EXPORT = """
def export(seconds):
    with open("export.bin", "wb", buffering=0) as file:
        for _ in range(10 * seconds):
            file.write(bytes(99_999)), time.sleep(0.1)
"""


def is_silent(job):
    assert job.finish() == 0, job.output[-3000:]
    assert "frozen" not in job.output


def test_waiting_for_a_peers_honest_work_is_no_incident(launch):
    body = """
        for number in guard.iterate(range(100)):
            step()
            if number == 50 and rank == 0:
                with open("samples.bin", "wb", buffering=0) as file:
                    for _ in range(260):
                        file.write(bytes(99_999)), time.sleep(0.1)
    """
    job = launch(script(body), command=torchrun(), abort_after=20)
    job.ends_well()
    assert len(job.said) == 1


def test_a_job_whose_ranks_are_all_suspended(launch):
    body = """
        for number in guard.iterate(range(900)):
            step()
            if number == 50:
                os.system(f"(sleep 25; kill -CONT {os.getpid()}) &")
                os.kill(os.getpid(), 19)
    """
    launch(script(body), command=torchrun(), abort_after=6).ends_well()


@pytest.mark.parametrize("last_step", [1300, 1450, 1600])  # the leader reads a healthy job once in 9 s
def test_a_rank_that_has_stopped_polling_is_not_blamed_when_the_leader_pauses(launch, last_step):
    body = f"""
        for number in guard.iterate(range({last_step} + 1)):
            time.sleep(0.02 if rank == 0 or number < 50 else 0)
            while rank == 1 and number == 50 and not os.path.exists("exported"):
                time.sleep(0.2)
            if number == {last_step} and rank == 0:
                open("exported", "w").close()
                time.sleep(6)
        dist.barrier()
    """
    launch(script(body), command=torchrun(), abort_after=20).ends_well()


def test_a_rank_that_looks_for_its_peers_export_a_set_number_of_times(launch):
    body = """
        for number in guard.iterate(range(100)):
            if (number, rank) == (50, 0):
                export(32)
                open("exported", "w").close()
            for attempt in range(60 * ((number, rank) == (50, 1))):
                if os.path.exists("exported"):
                    break
                time.sleep(10)
            step()
    """
    is_silent(launch(EXPORT + script(body), command=torchrun(), abort_after=30))


def test_ranks_that_are_suspended_in_turn_during_a_long_export(launch):
    body = """
        for number in guard.iterate(range(100)):
            if number == 50:
                os.system(f"(sleep {9 + 3 * rank}; kill -STOP {os.getpid()}; sleep 15; kill -CONT {os.getpid()}) &")
                export(12 * (rank == 0))
            step()
    """
    is_silent(launch(EXPORT + script(body), command=torchrun(), abort_after=6))


@pytest.mark.parametrize("folders", ["12", "112"])
def test_a_suspended_job_whose_nodes_share_no_folder(launch, folders):
    body = """
        for number in guard.iterate(range(400)):
            step()
            if number == 300:
                import subprocess
                subprocess.Popen(f"sleep 35; kill -CONT -{os.getpgrp()}", shell=True, start_new_session=True)
                os.killpg(0, 19)
    """
    is_silent(launch(in_folders(folders) + script(body), command=torchrun(len(folders)), abort_after=6))


def test_a_last_export_in_a_job_that_shares_no_folder(launch):
    body = """
        for number in guard.iterate(range(100)):
            export(28 * ((number, rank) == (99, 0)))
            step()
    """
    is_silent(launch(in_folders("12") + EXPORT + script(body) + "time.sleep(4)", command=torchrun()))


def test_an_export_that_holds_up_the_leaders_own_record(launch):
    body = """
        for number in guard.iterate(range(100)):
            export(45 * ((number, rank) == (50, 0)))
            step()
    """
    job = launch(EXPORT + script(body), command=torchrun(), abort_after=20)
    record = job.wait_for(lambda: (each := job.record()) and sum(bool(r.stall) for r in each.ranks) == 2 and each, "it")
    job.hang_the_record(record)
    is_silent(job)
