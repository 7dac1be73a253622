"""The Hub's client reads its settings at import, so each case is a process, against a loopback server."""

import hashlib
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

WEIGHTS = b"some weights"
FIND = """
import sys
from binfeed.runtime.models.hub import WeightsUnavailableError
from binfeed.runtime.models.kinds import find_model
try:
    print(find_model("resnet18").sha256)
except WeightsUnavailableError as error:
    print(error)
assert "torch" not in sys.modules
"""


def find(endpoint, **settings):
    env = {key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY")}
    env = {key: value for key, value in env.items() if not key.startswith("HF_")}
    env |= {"HF_ENDPOINT": endpoint, "HF_HOME": "hub", **settings}
    done = subprocess.run([sys.executable, "-c", FIND], env=env, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
    assert all(line.startswith("Note: ") for line in done.stderr.splitlines())
    return done.stdout


@pytest.fixture
def hub():
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            server.requests.append(self.path)
            is_file = self.path == f"/timm/resnet18.a1_in1k/resolve/main/{server.file_name}"
            self.send_response(server.status if is_file else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", '"abc"')
            self.send_header("Content-Length", str(len(WEIGHTS)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(WEIGHTS)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.status, server.file_name, server.requests = 200, "model.safetensors", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def assert_unavailable(output, reason):
    assert "The weights of resnet18.a1_in1k can't be downloaded" in output
    for words in (reason, "--checkpoint", "HF_HOME", "ONNX file", "--untrained"):
        assert words in output


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
def test_weights_are_downloaded_once(hub, file_name):
    hub.file_name = file_name
    assert find(hub.url).strip() == hashlib.sha256(WEIGHTS).hexdigest()
    hub.requests.clear()
    assert find(hub.url).strip() == hashlib.sha256(WEIGHTS).hexdigest()
    assert hub.requests == []


@pytest.mark.parametrize("status", [403, 404, 503])
def test_a_refusal(hub, status):
    hub.status = status
    assert_unavailable(find(hub.url), f"answered {status}")


def test_offline_mode(hub):
    assert_unavailable(find(hub.url, HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE is set")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("listening", "reason"), [(False, "refused"), (True, "no answer in time (HF_HUB_ETAG_TIMEOUT")]
)
def test_a_closed_port_and_a_black_hole(listening, reason):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if listening:
            server.listen()
        said = find(f"http://127.0.0.1:{server.getsockname()[1]}", HF_HUB_ETAG_TIMEOUT="1")
    assert_unavailable(said, reason)
