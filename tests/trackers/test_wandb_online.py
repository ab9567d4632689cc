"""The real W&B client, online, against a small server of our own on loopback."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from autopilot import trackers
from autopilot.trackers import wandb_private
from tests.trackers.support import Run


class Server(ThreadingHTTPServer):
    """Keeps one run. While it is `down` it still opens that run, but takes no data."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down = False
        self.run, self.history, self.summary = None, [], "{}"

    def steps(self):
        rows = map(json.loads, self.history)
        return [row["autopilot/step"] for row in rows if "autopilot/loss" in row]

    def take(self, files):
        self.history += files.get("wandb-history.jsonl", {}).get("content", [])
        self.summary = files.get("wandb-summary.json", {}).get("content", [self.summary])[-1]

    def answer(self, query, variables):
        project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
        if "upsertBucket" in query:
            self.run = self.run or {"id": "r", "name": variables["name"], "project": project}
            return {"upsertBucket": {"bucket": self.run, "inserted": True}}
        if "RunResumeStatus" in query:
            state = {
                "summaryMetrics": self.summary,
                "historyLineCount": len(self.history),
                "historyTail": json.dumps(self.history[-1:]),
                "eventsTail": "[]",
                "eventsLineCount": 0,
                "logLineCount": 0,
                "config": "{}",
                "wandbConfig": '{"t": 1}',
            }
            return {"model": project | {"bucket": self.run and self.run | state}}
        if "createRunFiles" in query:
            files = [{"name": name, "uploadUrl": f"{self.url}/f"} for name in variables["files"]]
            return {"createRunFiles": {"runID": "r", "uploadHeaders": [], "files": files}}
        return {"viewer": {"id": "u", "entity": "e", "username": "e"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers.get("Content-Encoding") == "gzip":
            body = gzip.decompress(body)
        status, answer = 200, {}
        if self.path.endswith("graphql"):
            asked = json.loads(body)
            answer = {"data": self.server.answer(asked["query"], asked.get("variables"))}
        elif self.server.down:
            status = 503
        elif self.path.endswith("file_stream"):
            self.server.take(json.loads(body).get("files") or {})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_PUT = do_POST

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "x" * 40)
        monkeypatch.setenv("WANDB_MODE", "online")
        yield server
        server.shutdown()


@pytest.mark.skipif(not wandb_private.finish_time_limit(1), reason="the client waits for good")
def test_what_was_only_queued_during_an_outage_is_sent_by_sync(server, monkeypatch):
    tracker = {"wandb": {"thin": False}}
    Run(tracker=tracker).train(5).end("interrupted")
    server.down = True
    with monkeypatch.context() as patch:
        patch.setattr("autopilot.trackers.wandb._FINISH_SECONDS", 0.3)
        run = Run(tracker=tracker, resume_at=5).train(5).end()
    assert len(run.warnings) == 1 and server.steps() == [1, 2, 3, 4, 5]

    server.down = False
    trackers.sync(run.dir)
    assert server.steps() == list(range(1, 11))
    assert run.cursor["complete"] == run.journal.stat().st_size
