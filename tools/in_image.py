"""Run a Make target in the image, as the caller and on the caller's files. This is DOCKER=1.

The host may have nothing but Docker or Podman, Make and Python 3.9, so it uses the standard library alone.
"""

from __future__ import annotations

import argparse
import os
import re
import shlex
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from tools.mounts import Mounts, mount_option

_IMAGE_SOURCE = Path("/opt/binfeed")
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NVIDIA_RUNTIME = "--runtime=nvidia"
JETSON_RELEASE = Path("/etc/nv_tegra_release")
# The environment's variables that name something to read. The Makefile lists its own.
_READ = (
    "BINFEED_TEST_DATA",
    "CK_CAFFE_IMAGENET_SYNSET_WORDS_TXT",
    "CK_ENV_DATASET_IMAGENET_AUX",
    "CK_ENV_DATASET_IMAGENET_PREPROCESSED_DIR",
    "CK_ENV_DATASET_IMAGENET_PREPROCESSED_SUBSET_FOF",
    "CK_ENV_TENSORRT_MODEL_FILENAME",
    "CK_ENV_TENSORRT_PLUGIN_PATH",
    "ML_MODEL_TENSORRT_PLUGIN",
)
_WRITTEN = ("OUT", "CK_RESULTS_DIR", "BINFEED_CACHE", "HF_HOME", "HF_HUB_CACHE")


def docker_command(options: argparse.Namespace, docker_args: list[str]) -> list[str]:
    """The `docker run` command. The variables that it names are put into this process's environment."""
    given = dict(setting.split("=", 1) for setting in options.set)
    variables = dict(setting.split("=", 1) for setting in options.inherit) | given
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    environment = {"BINFEED_CACHE": str(cache / "binfeed"), "HF_HOME": str(cache / "huggingface")}
    for name, value in os.environ.items():
        if any(fnmatchcase(name, pattern) for pattern in options.environment.split()):
            environment[name] = value or environment.get(name, "")  # an empty CUDA_VISIBLE_DEVICES hides GPUs
    for values in (environment, variables):
        if _VISIBLE in values:
            values[_VISIBLE] = _numbered_inside(values[_VISIBLE], options.gpus)
    is_podman = "podman" in _output(options.engine, "--version").lower()  # it may be installed as `docker`
    inputs = [*options.inputs.split(), *_READ]
    for name in {*inputs, *_WRITTEN} & variables.keys():
        if variables[name].startswith("~/"):  # the image has another home
            variables[name] = os.path.expanduser(variables[name])
    mounts = _mounts({"OUT": "out"} | environment | variables, inputs, docker_args)

    if options.target == "docker-shell":
        environment, command = environment | variables, ["bash"]
    else:
        # Each stays where it was given, since Make refuses unused ones only on its command line.
        environment |= {name: value for name, value in variables.items() if name not in given}
        command = ["make", options.target, *(f"{name}={variables[name]}" for name in given)]
    # By name alone, so that no token shows in the list of processes.
    os.environ.update(environment)
    return [
        *(options.engine, "run", "--rm", "--init", "--pull=never", "--shm-size=2g"),
        f"--workdir={Path.cwd()}",
        *_terminal_options(options.target),
        *_user_options(options.engine, is_podman),
        *_gpu_options(options.gpus, docker_args, is_podman),
        *["--security-opt=label=disable"] * is_podman,  # else SELinux denies the mounts and the GPUs
        *mounts.options(),
        # The image gives the dependencies and the checkout the code, so an edit needs no new build.
        *[mount_option(Path.cwd(), _IMAGE_SOURCE, read_only=True)] * (Path.cwd() != _IMAGE_SOURCE),
        *(f"--env={name}" for name in sorted(environment)),
        *docker_args,
        options.image,
        *command,
    ]


def _mounts(values: dict[str, str], inputs: list[str], docker_args: list[str]) -> Mounts:
    mounts = Mounts()
    mounts.write(Path.cwd())
    for name in _WRITTEN:
        if values.get(name):
            mounts.write(Path(values[name]))
    for path in ["data", *filter(None, map(values.get, inputs))]:
        mounts.read(Path(path))
    users_own = [
        folder for word in docker_args for folder in re.findall("[:=](/[^:,]+)", word)
    ]  # -v, --mount
    for word in shlex.split(values.get("ARGS", "")):
        path = word.partition("=")[2] if word.startswith("--") else word
        if "/" not in path or mounts.is_written(Path(path)):
            continue
        if any(map(Path(path).is_relative_to, users_own)):
            continue
        path = re.sub(r"(?<=\.py):[\w.]+$", "", path)  # FILE.py:NAME
        if not os.path.exists(path):
            raise ValueError(
                f"{path} does not exist, so it cannot be mounted, and nothing written there would be kept. "
                "Check an input's name, and put an output within OUT."
            )
        mounts.read(Path(path))
    return mounts


def _terminal_options(target: str) -> list[str]:
    # A terminal in the container joins standard error to standard output, so a pipe must not get one.
    if all(map(os.isatty, (0, 1, 2))):
        return ["--interactive", "--tty"]
    return ["--interactive"] if target == "docker-shell" else []


def _user_options(engine: str, is_podman: bool) -> list[str]:
    # Shared datasets are often open to one of the caller's other groups.
    groups = sorted(set(os.getgroups()) - {os.getgid()})
    # Where the engine is rootless, root is the caller.
    if is_podman and "true" in _output(engine, "info", "--format={{.Host.Security.Rootless}}"):
        return ["--user=0:0", *["--group-add=keep-groups"] * bool(groups)]
    if not is_podman and "rootless" in _output(engine, "info", "--format={{.SecurityOptions}}"):
        return ["--user=0:0"]
    return [f"--user={os.getuid()}:{os.getgid()}", *(f"--group-add={group}" for group in groups)]


def _gpu_options(gpus: str, docker_args: list[str], is_podman: bool) -> list[str]:
    """Ask for the GPUs in the way that this engine and machine take. Jetson refuses --gpus."""
    has_runtime = _NVIDIA_RUNTIME in "=".join(docker_args)  # as one word or two
    by_runtime = has_runtime or JETSON_RELEASE.exists()
    if gpus == "auto":
        gpus = "all" if by_runtime or _output("nvidia-smi", "--list-gpus").startswith("GPU ") else "none"
    if gpus == "none":
        return []
    devices = ",".join(map(str, range(int(gpus)))) if gpus.isdigit() else gpus.removeprefix("device=")
    if is_podman and not has_runtime:
        return [f"--device=nvidia.com/gpu={device}" for device in devices.split(",")]
    if by_runtime:
        return [*[_NVIDIA_RUNTIME] * (not has_runtime), f"--env=NVIDIA_VISIBLE_DEVICES={devices}"]
    # Docker reads this as CSV, and device=0,1 is one field.
    return [f'--gpus="{gpus}"' if gpus.startswith("device=") else f"--gpus={gpus}"]


def _numbered_inside(visible: str, gpus: str) -> str:
    """CUDA_VISIBLE_DEVICES for a container that has only some of the host's GPUs, and counts them from 0."""
    given = gpus.removeprefix("device=").split(",")
    if not (
        gpus.startswith("device=") and all(map(str.isdigit, given)) and {*visible.split(",")} <= {*given}
    ):
        return visible
    return ",".join(str(sorted(given, key=int).index(number)) for number in visible.split(","))


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout
    except OSError:
        return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("--engine", required=True, help="docker or podman")
    parser.add_argument("--image", required=True)
    parser.add_argument("--inputs", required=True, help="the variables that name something to read")
    parser.add_argument("--gpus", required=True)
    parser.add_argument("--environment", required=True, help="patterns of the variables to pass in")
    parser.add_argument("--set", action="append", default=[], help="NAME=VALUE from Make's command line")
    parser.add_argument("--inherit", action="append", default=[], help="NAME=VALUE from Make's environment")
    end = sys.argv.index("--")
    try:
        command = docker_command(parser.parse_args(sys.argv[1:end]), sys.argv[end + 1 :])
        os.execvp(command[0], command)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: cannot run in the image: {error}")


if __name__ == "__main__":
    main()
