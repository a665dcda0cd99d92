from stallguard.cli.jobs import load_job


def assert_restarted_from_its_checkpoint(job):
    assert job.finish() == 0, job.output[-4000:]
    assert "resuming at epoch 2" in job.output
    first, second = (load_job([folder]) for folder in sorted(job.directory.iterdir()))
    assert (first.name, first.attempt, first.outcome) == (second.name, 1, "aborted")
    assert [(each.cause, each.ranks) for each in first.incidents if each.kind != "slowdown"] == [("user_code", (1,))]
    assert (second.attempt, second.outcome, len(second.ranks)) == (2, "finished", 2)
