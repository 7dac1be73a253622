"""Stand-ins for the docker and nvidia-smi commands. The first records its calls and runs nothing."""

import csv
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]

_DOCKER = """#!{python} -IS
import json, os, sys
with open({log!r}, "a") as log:
    print(json.dumps([sys.argv[1:], dict(os.environ)]), file=log)
podman = os.environ.get("FAKE_PODMAN")
if sys.argv[1] == "--version":
    print("podman version 4.3.1" if podman else "Docker version 28.2.2")
elif sys.argv[1] == "info" and bool(podman) == ("SecurityOptions" in sys.argv[2]):
    sys.exit(125)  # each engine knows only its own fields
elif sys.argv[1] == "info":
    print(str(podman == "rootless").lower() if podman else os.environ.get("FAKE_SECURITY", "[name=seccomp]"))
sys.exit(7 if sys.argv[1] == os.environ.get("FAKE_FAILS") else 0)
"""
_NVIDIA_SMI = """#!/bin/sh
[ -n "$FAKE_GPU" ] && echo "GPU 0: $FAKE_GPU" || { echo "No devices were found"; exit 6; }
"""


@dataclass
class Container:
    """What a `docker run` asked for."""

    options: list[str]
    image: str
    command: list[str]
    host_environment: dict[str, str]

    def values(self, flag):
        return [word.partition("=")[2] for word in self.options if word.startswith(f"{flag}=")]

    @property
    def environment(self):
        names = [name for name in self.values("--env") if "=" not in name]
        return {name: self.host_environment[name] for name in names}

    @property
    def mounts(self):
        """Each target's source, and "ro" or "rw"."""
        rows = list(csv.reader(self.values("--mount")))
        fields = [dict(field.partition("=")[::2] for field in row) for row in rows]
        mounts = {Path(f["target"]): (Path(f["source"]), "ro" if "readonly" in f else "rw") for f in fields}
        assert len(mounts) == len(rows), "Docker refuses a target that is mounted twice"
        return mounts


class DockerHost:
    """A checkout, a home and the stand-ins, all within `folder`."""

    def __init__(self, folder, parts=("Makefile", "make", "tools")):
        self.checkout, self.home, self._bin = folder / "my checkout", folder / "my home", folder / "bin"
        self._log = folder / "docker.jsonl"
        for each in (self.checkout / "data", self.home, self._bin):
            each.mkdir(parents=True)
        for part in parts:
            (shutil.copytree if (CHECKOUT / part).is_dir() else shutil.copy)(
                CHECKOUT / part, self.checkout / part
            )
        docker = _DOCKER.format(python=os.path.realpath(sys.executable), log=str(self._log))
        for name, text in (("docker", docker), ("nvidia-smi", _NVIDIA_SMI)):
            (self._bin / name).write_text(text)
            (self._bin / name).chmod(0o755)
        (self._bin / "python3").symlink_to(os.path.realpath(sys.executable))

    def make(self, *words, ok=True, **environment):
        self._log.write_text("")
        environment |= {"PATH": f"{self._bin}{os.pathsep}{os.environ['PATH']}", "HOME": str(self.home)}
        result = subprocess.run(
            ["make", *words], cwd=self.checkout, env=environment, capture_output=True, text=True
        )
        assert (result.returncode == 0) == ok, result.stderr
        return result

    def calls(self, verb):
        calls = map(json.loads, self._log.read_text().splitlines())
        return [(words[1:], environment) for words, environment in calls if words[0] == verb]

    def containers(self):
        found = []
        for words, environment in self.calls("run"):
            at = next(index for index, word in enumerate(words) if not word.startswith("-"))
            found.append(Container(words[:at], words[at], words[at + 1 :], environment))
        return found

    def container(self, *words, **environment):
        self.make(*words, "DOCKER=1", **environment)
        [container] = self.containers()
        return container
