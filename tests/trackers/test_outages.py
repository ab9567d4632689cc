import contextlib
import http.server
import os
import random
import socket
import subprocess
import sys
import threading

import mlflow
import psutil
import pytest
from mlflow.server import constants

from autopilot import trackers
from autopilot.errors import AutopilotError
from tests.trackers.support import Run, curve, until


@pytest.fixture
def port():
    """Bound throughout, so that nothing else gets it while the server is down."""
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


# What `mlflow server` runs in its worker. It is imported once, and forked for each line of input.
SERVERS = """
import gc, os, sys
gc.disable()
import uvicorn
from mlflow.server.fastapi_app import app
for port in sys.stdin:
    if (server := os.fork()) == 0:
        uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")
        os._exit(1)
    print(server, flush=True)
    os.waitpid(server, 0)
os._exit(0)
"""


@pytest.fixture
def mlflow_server(client, port, tmp_path):
    """A context in which the client's store is served. The server is killed at its end."""
    environment = os.environ | {
        constants.BACKEND_STORE_URI_ENV_VAR: client.tracking_uri,
        constants.ARTIFACT_ROOT_ENV_VAR: "mlflow-artifacts:/",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(tmp_path / "mlartifacts"),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_MODEL_CATALOG_URI": "",
    }

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    @contextlib.contextmanager
    def serving():
        print(port, file=servers.stdin, flush=True)
        server = psutil.Process(int(servers.stdout.readline()))
        try:
            until(lambda: listening() or not server.is_running())
            assert server.is_running()
            yield
        finally:
            server.kill()
            until(lambda: not listening())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", SERVERS], env=environment, **pipes) as servers:
        yield serving


@contextlib.contextmanager
def broken_server(status):
    """Answers every request with `status`, or never with None."""
    requests, released = [], threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(status) if status else released.wait()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://ann:hunter2@127.0.0.1:{server.server_port}", requests
        finally:
            released.set()
            server.shutdown()


def test_a_real_server_that_comes_and_goes(
    client, mlflow_server, port, tmp_path, monkeypatch, capsys
):
    uri = f"http://ann:hunter2@127.0.0.1:{port}"
    settings = {"mlflow": {"uri": uri, "thin": False}}
    generator = random.getstate()
    survivor, casualty = (Run(name, settings).train(50).decide() for name in ("one", "two"))
    until(lambda: survivor.warnings and casualty.warnings)  # down at the start
    with mlflow_server():
        until(lambda: survivor.cursor["offset"] and casualty.cursor["offset"])
    survivor.train(50).decide()
    casualty.train(50).decide().end()
    with pytest.raises(AutopilotError, match="Connection refused"):
        trackers.sync(casualty.dir)

    with mlflow_server():
        survivor.end()
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
        lines = trackers.sync(casualty.dir)
        for run in (survivor, casualty):
            copy = trackers.fetch_journal(f"mlflow:{run.id}", tmp_path / "copy")
            assert copy.read_bytes() == run.journal.read_bytes()

    assert random.getstate() == generator and capsys.readouterr().out == ""
    assert len(client.search_runs([client.get_experiment_by_name("autopilot").experiment_id])) == 2
    for run in (survivor, casualty):
        assert curve(client, run.id, "autopilot/loss") == [(s, 1 / s) for s in range(1, 101)]
        found = client.get_run(run.id)
        assert (found.info.status, found.data.metrics["autopilot/interventions"]) == ("FINISHED", 2)
        assert len(run.warnings) == 1 and "autopilot sync" in run.warnings[0]
        stored = [file.read_text() for file in run.dir.iterdir()]
        assert "hunter2" not in str(
            [stored, found, lines, run.warnings, run.publisher.destinations]
        )


@pytest.mark.parametrize(("status", "retried"), [(429, True), (503, True), (401, False)])
def test_a_refusing_server_costs_one_warning(status, retried):
    generator = random.getstate()
    with broken_server(status) as (uri, requests):
        run = Run(tracker={"mlflow": {"uri": uri}}).train(5).decide()
        until(lambda: run.warnings)
        assert (len(requests) > 1) == retried
        run.train(5).decide().end()
    assert len(run.warnings) == 1 and str(status) in run.warnings[0]
    assert "hunter2" not in run.warnings[0] and random.getstate() == generator


def test_close_gives_a_failing_server_five_tries():
    with broken_server(503) as (uri, requests):
        run = Run().train(5).end()
        with pytest.raises(AutopilotError, match="503"):
            trackers.sync(run.dir, uri=uri)  # which is one closing round
    assert len(requests) == 5


def test_close_leaves_a_silent_server_behind_and_sync_can_go_elsewhere(client):
    with broken_server(None) as (uri, requests):
        run = Run(tracker={"mlflow": {"uri": uri}}).train(5)
        until(lambda: requests)
        run.end(deadline=0.1)
        assert len(run.warnings) == 1 and "did not finish in time" in run.warnings[0]
        trackers.sync(run.dir, uri=client.tracking_uri)
    assert len(curve(client, run.id, "autopilot/loss")) == 5


def test_a_lost_answer_neither_doubles_the_run_nor_its_points(client, monkeypatch):
    def losing_every_other_answer(method):
        calls = []

        def call(*args, **kwargs):
            result = method(*args, **kwargs)
            calls.append(None)
            if len(calls) % 2:
                raise ConnectionResetError
            return result

        return call

    with monkeypatch.context() as patch:
        for name in ("create_experiment", "create_run", "log_batch", "log_artifact"):
            method = getattr(mlflow.MlflowClient, name)
            patch.setattr(mlflow.MlflowClient, name, losing_every_other_answer(method))
        run = Run(tracker="mlflow").train(10).decide().end()
    (found,) = client.search_runs([client.get_experiment_by_name("autopilot").experiment_id])
    assert found.info.status == "FINISHED" and run.warnings == []
    assert len(curve(client, run.id, "autopilot/loss")) == 10


def test_a_store_that_refuses_files_still_gets_the_rest(client, tmp_path):
    (tmp_path / "mlruns").write_text("a file in the way")
    run = Run(tracker="mlflow").train(5).decide().end()
    found = client.get_run(run.id)
    assert found.info.status == "FINISHED" and "Step 5" in found.data.tags["mlflow.note.content"]
    assert len(run.warnings) == 1
    (tmp_path / "mlruns").unlink()
    trackers.sync(run.dir)
    assert trackers.fetch_journal(f"mlflow:{run.id}", tmp_path).exists()
