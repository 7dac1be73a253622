"""The manual's ssh script, against a real sshd that the test starts on loopback."""

import getpass
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed.verdict.run_folder import read_run
from tests.support.guessers import write_guesser, write_samples
from tests.support.manual import CHECKOUT

pytestmark = pytest.mark.slow

RUN = "./board.sh {model} {inputs} {outputs}"


def write_script(path, text):
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture(autouse=True)
def _board(tmp_path, monkeypatch):
    if not (sshd := shutil.which("sshd") or shutil.which("sshd", path="/usr/sbin")):
        pytest.skip("needs OpenSSH's sshd")
    home = tmp_path / "board"
    (home / "tmp").mkdir(parents=True)
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", home / key], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    (home / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {home}/host\nAuthorizedKeysFile {home}/user.pub\n"
        "StrictModes no\nPidFile none\nPasswordAuthentication no\n"
        f"SetEnv PATH={home}:/usr/bin:/bin BOARD_HOME={home} TMPDIR={home}/tmp HOME={home}\n"
    )
    (home / "known_hosts").write_text(f"[127.0.0.1]:{port} {(home / 'host.pub').read_text()}")
    (home / "config").write_text(
        f"Host board\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nIdentityFile {home}/user\n"
        f"IdentitiesOnly yes\nUserKnownHostsFile {home}/known_hosts\n"
    )
    tool = shlex.join([sys.executable, "-I", str(CHECKOUT / "tests/support/msame.py")])
    write_script(home / "msame", f'#!/bin/sh\nexec {tool} "$@"\n')
    write_script(home / "ssh", f'#!/bin/sh\nexec {shutil.which("ssh")} -F {home}/config "$@"\n')
    manual = (CHECKOUT / "docs/another-device.md").read_text()
    write_script(Path("board.sh"), re.search(r"(?s)```sh\n(#!/bin/bash.*?)```", manual)[1])
    monkeypatch.setenv("PATH", f"{home}:{os.environ['PATH']}")
    with subprocess.Popen([sshd, "-D", "-f", home / "sshd_config", "-E", home / "log"]) as server:
        try:
            for _ in range(100):
                if subprocess.run(["ssh", "board", "true"], capture_output=True).returncode == 0:
                    break
                time.sleep(0.1)
            else:
                pytest.fail(f"sshd lets nobody in: {(home / 'log').read_text()}")
            yield
        finally:
            server.terminate()


def outputs(result):
    return next(iter(read_run(result.run.folder).outputs.values()))


def test_a_dropped_connection_is_resumed():
    write_samples("set", 1000)
    model = write_guesser("a model's file.onnx")
    options = {"reference": model, "run": RUN, "run_portion": 0, "output_dtype": "float32", "time_budget": 0}
    Path("board/drop").touch()
    with pytest.raises(binfeed.BinfeedError, match=r"(?s)exit code 255.*closed.*resume after 250 samples"):
        binfeed.validate("set", model, **options)
    result = binfeed.validate("set", model, **options)
    assert (result.verdict, result.error, read_run(result.run.folder).run.backend) == ("PASS", 0, "msame")
    assert (len(Path("board/calls.txt").read_text().split()), list(Path("board/tmp").iterdir())) == (7, [])


def test_resnet18_gets_the_same_outputs_and_verdict_as_here(run, photos):
    run("export-model", "resnet18.a1_in1k", "-o", "resnet18.onnx")
    options = {"limit": 40, "max_drop": 10, "time_budget": 0}
    here = binfeed.validate(
        photos, "resnet18.onnx", backend="onnxruntime", device="cpu", out="here", **options
    )
    there = binfeed.validate(photos, "resnet18.onnx", run=RUN, out="there", **options)
    assert (here.verdict, there.verdict, there.run.top1) == ("PASS", "PASS", here.run.top1)
    np.testing.assert_allclose(outputs(there), outputs(here), atol=1e-5)
