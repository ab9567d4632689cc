import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

SECRET = "s3cr3t-T0K3N"


class Hook(ThreadingHTTPServer):
    """A webhook on loopback. It answers with `statuses` in turn, then 200; None never answers."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.secret = SECRET
        self.url = f"http://127.0.0.1:{self.server_port}/hook/{SECRET}"
        self.statuses, self.attempts, self.received = [], 0, []
        self.released = threading.Event()

    def events(self):
        return [(message["event"], message["step"]) for message in self.received]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hook.attempts += 1
        status = hook.statuses.pop(0) if hook.statuses else 200
        if status is None:
            hook.released.wait()
            return
        if status == 200 and self.path.endswith(SECRET):
            hook.received.append(body)
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


@pytest.fixture
def hook(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("AUTOPILOT_NOTIFY", raising=False)
    with Hook() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()
