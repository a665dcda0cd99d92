"""MLflow's real server and TensorBoard's own reader, told by every kind of loop while it is still frozen."""

import gzip
import json
import os
import signal
import textwrap
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import Request, urlopen

import pytest

from stallguard.model.tracker import Run, Update, Verdict
from stallguard.trackers.mlflow import Link
from stallguard.trackers.web import basic_login
from support.boards import board
from support.evidence import ON_SOCKET, rank, verdict_on
from support.jobs import stallguard, until
from support.mlflow_server import OFFLINE, client_for, mlflow_server, only_run

PREAMBLE = """
import os, re, socket, time, mlflow, stallguard
from support.loops import batches, held, silent_server
mlflow.set_experiment(os.environ["TEST_JOB"])
began = None
def freeze_soon():
    global began
    began = began or time.monotonic()
    time.sleep(0.02)
    if time.monotonic() - began > 12:
        re.match(r"(a+)+$", "a" * 64 + "!")
"""
LOOPS = {
    "plain": """
        from torch.utils.tensorboard import SummaryWriter
        writer = SummaryWriter("board")
        with mlflow.start_run(), stallguard.watch() as guard:
            for step, _ in enumerate(guard.iterate(batches())):
                freeze_soon()
                if step % 50 == 0:
                    mlflow.log_metric("loss", 1, step), writer.add_scalar("loss", 1, step)
    """,
    "lightning": """
        from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
        from support import digits
        class Model(digits.Classifier):
            def loss(self, batch):
                freeze_soon()
                return super().loss(batch)
        loggers = [TensorBoardLogger("board"), MLFlowLogger(os.environ["TEST_JOB"])]
        digits.trainer(logger=loggers).fit(Model(), digits.loader())
    """,
    "keras": """
        import keras, numpy
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        freezer = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: freeze_soon())
        callbacks = [keras.callbacks.TensorBoard("board"), stallguard.StallGuardCallback(), freezer]
        rows = numpy.ones((100, 1))
        with mlflow.start_run():
            model.fit(rows, rows, batch_size=1, epochs=999, validation_split=0.1, callbacks=callbacks, verbose=0)
    """,
    "trainer": """
        import torch
        from transformers import Trainer, TrainingArguments
        class Model(torch.nn.Linear):
            def forward(self, row, labels):
                freeze_soon()
                return {"loss": super().forward(row).sum()}
        options = TrainingArguments("board", max_steps=99999, report_to=["mlflow", "tensorboard"], use_cpu=True,
                                    save_strategy="no", disable_tqdm=True)
        rows = [{"row": torch.ones(1), "labels": 0}] * 800
        Trainer(Model(1, 1), options, train_dataset=rows, callbacks=[stallguard.StallGuardCallback()]).train()
    """,
}
TWO_CAUSES = """
    from support.boards import writer_in
    os.environ["MLFLOW_TRACKING_TOKEN"] = "opensesame"
    writer, server = writer_in("board"), silent_server()
    with mlflow.start_run(tags={"mine": "kept"}, description="my notes"), stallguard.watch() as guard:
        for _ in guard.iterate(range(400)):
            time.sleep(0.02)
        while held():
            time.sleep(0.5)
        socket.create_connection(server.getsockname()).recv(1)
"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) as started:
        yield started


def start(launch, body, uri, env=(), **options):
    env = {
        **OFFLINE,
        "MLFLOW_TRACKING_URI": uri,
        "STALLGUARD_STARTUP_TIMEOUT": 600,
        "STALLGUARD_RESCUE": 0,
        **dict(env),
    }
    return launch(PREAMBLE + textwrap.dedent(body), env=env, **options)


def our_board(job):
    (folder,) = list(job.folder.glob("board/**/stallguard")) or [job.folder / "none"]
    return board(folder)


def run_once_tagged(job, client, name, value):
    def tagged():
        run = only_run(client, job.mark)
        return run if run and run.data.tags.get(f"stallguard/{name}") == value else None

    return job.wait_for(tagged, f"MLflow's {name} to be {value}")


def stacks_in(client, run, folder):
    path = "stallguard/incident-1-stacks.txt"
    until(lambda: path in [each.path for each in client.list_artifacts(run.info.run_id, "stallguard")], "the stacks")
    with open(client.download_artifacts(run.info.run_id, path, str(folder))) as file:
        return file.read()


@pytest.mark.slow
@pytest.mark.parametrize("loop", LOOPS)
def test_both_hear_of_a_freeze_that_holds_the_gil_and_mlflows_run_fails(launch, server, loop, tmp_path):
    job, client = start(launch, LOOPS[loop], server[0], timeout=8, abort_after=30), client_for(server[0])
    run = run_once_tagged(job, client, "cause", "busy_loop")
    shown = job.wait_for(lambda: "stallguard/incident_1/text_summary" in (found := our_board(job)) and found, "a text")
    assert (run.info.status, job.process.poll()) == ("RUNNING", None)
    assert "re.match" in run.data.tags["stallguard/verdict"] and "re.match" in stacks_in(client, run, tmp_path)
    assert "re.match" in shown["stallguard/incident_1/text_summary"][0][1]
    assert "freeze_soon" in shown["stallguard/incident_1/stacks/text_summary"][0][1]
    assert job.finish() != 0
    run = only_run(client, job.mark)
    assert run.info.status == "FAILED"
    assert run.data.metrics["stallguard/step_seconds"] > 0.01 and run.data.metrics["stallguard/seconds_stalled"] > 8
    assert our_board(job)["stallguard/seconds_stalled"][-1][1] > 8
    paces = [board(each.parent).get("stallguard/step_seconds") for each in job.folder.glob("board/**/events.*")]
    assert len(list(filter(None, paces))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("store", ["server", "sqlite"])
def test_a_cause_is_corrected_and_nothing_of_the_users_is_touched(launch, server, store, tmp_path):
    job = start(launch, TWO_CAUSES, server[0] if store == "server" else "sqlite:///my.db", timeout=5)
    job.verdict()
    client = client_for(server[0] if store == "server" else f"sqlite:///{job.folder}/my.db")
    run = run_once_tagged(job, client, "cause", "user_code")
    client.set_tag(run.info.run_id, "set in the UI", "kept")
    job.release()
    run = run_once_tagged(job, client, "incident_1/cause", "network")
    tags = run.data.tags
    assert (tags["stallguard/cause"], tags["stallguard/incident_count"], run.data.params) == ("network", "1", {})
    assert (tags["mine"], tags["set in the UI"], tags["mlflow.note.content"]) == ("kept", "kept", "my notes")
    assert run.data.metrics["stallguard/step_seconds"] > 0.01
    until(lambda: "create_connection" in stacks_in(client, run, tmp_path), "the new stacks")
    (step, _), (same_step, corrected) = our_board(job)["stallguard/incident_1/text_summary"]
    assert step == same_step and "create_connection" in corrected
    stored = [each for each in job.directory.rglob("*") if each.is_file()]
    assert any(each.suffix == ".gz" for each in stored)
    for path in stored:
        assert b"opensesame" not in (gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes())


@pytest.mark.slow
def test_a_server_that_hangs_holds_up_nothing_and_catches_up(launch, server, pager):
    uri, process = server
    with_login = uri.replace("//", "//me:hunter2@")
    env = {"STALLGUARD_NOTIFY": pager.url, "STALLGUARD_ALERT_AFTER": 0}
    job, client = start(launch, TWO_CAUSES, with_login, env, timeout=5), client_for(uri)
    job.wait_for_output("watching")
    os.killpg(process.pid, signal.SIGSTOP)
    try:
        job.wait_for(lambda: pager.pages and "stallguard/incident_1/text_summary" in our_board(job), "the others")
        job.wait_for_output("MLflow did not take the verdict")
    finally:
        os.killpg(process.pid, signal.SIGCONT)
    run_once_tagged(job, client, "cause", "user_code")
    assert "hunter2" not in "".join([*job.said, json.dumps(pager.pages)])


@pytest.mark.slow
def test_all_three_get_the_speed_ups_of_the_report(launch, server, wandb_server):
    body = """
        import torch, wandb
        from support.boards import writer_in
        class Slow(list):
            def __getitem__(self, index):
                time.sleep(0.05)
                return index
        writer, _ = writer_in("board"), wandb.init(project="digits")
        with mlflow.start_run():
            with stallguard.watch() as guard:
                while held():
                    for _ in guard.iterate(torch.utils.data.DataLoader(Slow(range(200)))):
                        time.sleep(0.01)
            time.sleep(900)
    """
    job, client = start(launch, body, server[0], wandb_server.env), client_for(server[0])
    job.wait_for(lambda: wandb_server.summary().get("stallguard/speedup"), "a speed-up")
    job.release()
    job.wait_for(lambda: not job.record().ranks[0].position.in_fit, "the end of the fit")

    def told_alike():
        speedups = json.loads(stallguard("report", job.directory, "--json").stdout)["speedups"]
        table = wandb_server.files.get(wandb_server.summary()["stallguard/speedups"]["path"], '{"data": []}')
        tags = only_run(client, job.mark).data.tags
        return (
            [row[1] for row in json.loads(table)["data"]] == [each["change"] for each in speedups]
            and tags.get("stallguard/speedup") == speedups[0]["change"]
            and textwrap.dedent(our_board(job)["stallguard/speedups/text_summary"][-1][1]).strip()
            == tags["stallguard/speedups"]
        )

    job.wait_for(told_alike, "the same list everywhere")
    assert "num_workers" in wandb_server.summary()["stallguard/speedup"]


def test_tensorboard_hears_from_a_plain_loop_and_its_own_run_is_left_alone(launch):
    source = """
        import time, stallguard
        from support.boards import writer_in
        writer = writer_in("board")
        with stallguard.watch() as guard:
            for step in guard.iterate(range(300)):
                time.sleep(0.02), writer.add_scalar("loss", 1, step)
            writer.flush()
            time.sleep(9000)  # culprit
    """
    job = launch(source, timeout=4)
    job.verdict()
    shown = job.wait_for(lambda: "stallguard/incident_1/text_summary" in (found := our_board(job)) and found, "a text")
    assert "time.sleep(9000)" in shown["stallguard/incident_1/stacks/text_summary"][0][1]
    assert shown["stallguard/step_seconds"][0][1] > 0.01
    assert board(job.folder / "board") == {"loss": [(step, 1) for step in range(300)]}


@pytest.mark.slow
def test_each_trial_of_a_healthy_sweep_gets_its_own_series_and_ends_as_it_would(launch, server):
    body = """
        for pause in (0.02, 0.2):
            with mlflow.start_run(run_name=str(pause)), stallguard.watch() as guard:
                for _ in guard.iterate(range(round(15 / pause))):
                    time.sleep(pause)
    """
    job, client = start(launch, body, server[0]), client_for(server[0])
    job.ends_well()
    runs = {
        each.info.run_name: each for each in client.search_runs([client.get_experiment_by_name(job.mark).experiment_id])
    }
    paces = {name: run.data.metrics["stallguard/step_seconds"] for name, run in runs.items()}
    assert 0.01 < paces["0.02"] < paces["0.2"]
    second = client.get_metric_history(runs["0.2"].info.run_id, "stallguard/step_seconds")
    assert all(each.step <= 75 for each in second)
    for run in runs.values():
        assert run.info.status == "FINISHED" and "stallguard/cause" not in run.data.tags


@pytest.fixture
def guarded_server(server):
    """The server behind a proxy that wants a password."""

    class Proxy(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))) or None
            status, answer = 401, b"{}"
            if self.headers["Authorization"] == basic_login("me", "hunter2"):
                request = Request(
                    server[0] + self.path, body, {"Content-Type": "application/json"}, method=self.command
                )
                with urlopen(request) as reply:
                    status, answer = reply.status, reply.read()
            self.send_response(status)
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST

    with HTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize("login", ["variables", "file"])
def test_a_server_that_wants_a_login_and_keeps_its_artifacts_elsewhere(server, guarded_server, login, tmp_path):
    client, variables = client_for(server[0]), {"MLFLOW_TRACKING_USERNAME": "me", "MLFLOW_TRACKING_PASSWORD": "hunter2"}
    if login == "file":
        (tmp_path / ".mlflow").mkdir()
        lines = [f"{name.lower()} = {value}" for name, value in variables.items()]
        (tmp_path / ".mlflow/credentials").write_text("\n".join(["[mlflow]", *lines]))
        variables = {"HOME": str(tmp_path)}
    run_id = client.create_run(client.create_experiment(login, str(tmp_path / "store"))).info.run_id
    details = {"id": run_id, "uri": guarded_server, "folder": "/", "variables": variables}
    link = Link(Run("mlflow", run_id, details), pytest.fail)
    link.send(Update(verdicts=(Verdict(verdict_on(rank(0, ON_SOCKET)), {"cause": "network"}, "x" * 9000, "stacks"),)))
    link.fail()
    run = client.get_run(run_id)
    assert (run.info.status, run.data.tags["stallguard/cause"]) == ("FAILED", "network")
    assert [each.read_text() for each in (tmp_path / "store").rglob("incident-1-stacks.txt")] == ["stacks"]
    assert (link.send_seconds > 60) == (login == "file")  # only then is MLflow's client needed for everything
