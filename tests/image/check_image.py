"""`make test-image`: docker/Dockerfile built by buildah on a local Debian base, GPU parts off, then used.

It needs root, the network and minutes, so its name keeps it out of `make test`.
"""

import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.docker import CHECKOUT, DockerHost
from tests.support.images import class_folders, save_picture
from tests.support.models import write_classifier
from tools.image_packages import wanted_packages

SUITE, SUITE_PYTHON, SUITE_GLIBC = "bookworm", "3.11", 36
# The vfs driver copies every layer, so torch stays out.
EXTRAS = ["opencv"]
USER = 4321
QUICK = "ARGS=--time-budget 0.1"


def call(*words, ok=True):
    result = subprocess.run(list(map(str, words)), capture_output=True, text=True)
    assert (result.returncode == 0) == ok, result.stdout[-4000:] + result.stderr[-4000:]
    return result


def make_debian(root):
    call("debootstrap", "--variant=minbase", SUITE, root, *os.environ.get("DEBIAN_MIRROR", "").split())
    # Proxies and the like.
    settings = call("apt-config", "dump", "--no-empty", "Acquire").stdout.splitlines(keepends=True)
    wanted = [line for line in settings if line.startswith(("Acquire::http", "Acquire::Check"))]
    (root / "etc/apt/apt.conf.d/99host").write_text("".join(wanted))


def download_wheels(folder):
    """Here rather than in the build, where pip would lack the host's configuration."""
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, SUITE_GLIBC + 1))]
    call(
        *(sys.executable, "-m", "pip", "download", "--dest", folder, "--only-binary=:all:"),
        *("--python-version", SUITE_PYTHON, *(f"--platform={tag}_{platform.machine()}" for tag in tags)),
        *("--constraint", CHECKOUT / "requirements.txt", *wanted_packages(EXTRAS, tensorrt=None)),
    )


@pytest.fixture(scope="module")
def in_image():
    missing = [tool for tool in ("buildah", "debootstrap") if not shutil.which(tool)]
    if missing or os.getuid():
        pytest.fail("This needs root, and: apt-get install buildah debootstrap", pytrace=False)
    with tempfile.TemporaryDirectory(prefix="binfeed-image-") as scratch:
        root, wheels = Path(scratch, "debian"), Path(scratch, "wheels")
        buildah = ["buildah", "--storage-driver=vfs", f"--root={scratch}/store", f"--runroot={scratch}/state"]
        make_debian(root)
        download_wheels(wheels)
        base = call(*buildah, "from", "scratch").stdout.strip()
        call(*buildah, "copy", base, root, "/")
        settings = ["PATH=/usr/sbin:/usr/bin:/sbin:/bin", "PIP_NO_INDEX=1", "PIP_FIND_LINKS=/wheels"]
        call(*buildah, "config", *(f"--env={setting}" for setting in settings), base)
        call(*buildah, "commit", "--rm", "--format=docker", base, "localhost/debian")
        arguments = ["BASE=localhost/debian", "DEVEL=localhost/debian", "GPU=0", f"EXTRAS={' '.join(EXTRAS)}"]
        call(
            *(
                *buildah,
                "build",
                "--isolation=chroot",
                "--pull-never",
                "--format=docker",
                "--tag=localhost/binfeed",
            ),
            *(f"--build-arg={argument}" for argument in arguments),
            *(f"--volume={wheels}:/wheels:ro", "--file", CHECKOUT / "docker/Dockerfile", CHECKOUT),
        )
        container = call(*buildah, "from", "--pull-never", "localhost/binfeed").stdout.strip()
        yield lambda options, *command, ok=True: call(
            *buildah, "run", "--isolation=chroot", *options, container, "--", *command, ok=ok
        )


def give_to_user(folder):
    call("chown", "-R", f"{USER}:{USER}", folder)


def owners(folder):
    return {path.lstat().st_uid for path in folder.rglob("*")}


def samples_benched(out):
    [report] = out.glob("runs/*/report.json")
    return json.loads(report.read_text())["results"][0]["samples"]


def test_the_image_has_its_own_user_headless_opencv_and_none_of_the_checkouts_litter(in_image):
    assert in_image([], "id", "-un").stdout == "binfeed\n"
    assert in_image([], "python", "-c", "import cv2.version as v; print(v.headless)").stdout == "True\n"
    assert not {".git", ".venv"} & set(in_image([], "ls", "-A").stdout.split())
    assert "preprocess-images" in in_image([], "make", "help").stdout


def test_a_plain_run_preprocesses_and_benches_as_any_user(in_image, tmp_path):
    data, out = tmp_path / "data", tmp_path / "out"
    class_folders(data / "imagenet/val", {"n01440764": 3, "n02102040": 2})
    write_classifier(data / "tiny.onnx", sample_shape=(3, 224, 224), classes=1000)
    out.mkdir()
    give_to_user(tmp_path)
    options = [f"--user={USER}:{USER}", f"-v={data}:/opt/binfeed/data:ro", f"-v={out}:/opt/binfeed/out"]

    assert "Read-only file system" in in_image(options, "touch", "data/new", ok=False).stderr
    in_image(options, "make", "preprocess-images", "BS=2")
    in_image(options, "make", "bench", "BATCHES=out/resnet50-bs2", "MODEL=data/tiny.onnx", QUICK)
    assert samples_benched(out) == 5
    assert owners(out) == {USER}


def test_what_docker_1_asks_for_works(in_image, tmp_path):
    host = DockerHost(tmp_path, parts=("Makefile", "make", "tools", "common", "scripts"))
    class_folders(tmp_path / "disk 2/val", {"n01440764": 2})
    save_picture(tmp_path / "disk 2/val/n01440764/thin.jpg", 2400, 20)  # always resized by numba's kernel
    (tmp_path / "datasets").symlink_to("disk 2")
    (host.checkout / "data/imagenet").mkdir()
    (host.checkout / "data/imagenet/val").symlink_to(tmp_path / "datasets/val")
    (host.home / "my models").mkdir()
    write_classifier(host.home / "my models/tiny.onnx", sample_shape=(3, 224, 224), classes=1000)
    out = tmp_path / "my out"

    def replay(*words):
        asked = host.container(*words, f"OUT={out}")
        give_to_user(tmp_path)
        options = [f"--user={USER}:{USER}", f"--workingdir={asked.values('--workdir')[0]}"]
        options += [f"-v={source}:{target}:{mode}" for target, (source, mode) in asked.mounts.items()]
        options += [f"--env={name}={value}" for name, value in asked.environment.items()]
        assert "Read-only file system" in in_image(options, "touch", "data/imagenet/val/new", ok=False).stderr
        return in_image(options, *asked.command)

    assert f"{out}/resnet50-bs16" in replay("preprocess-images").stdout
    replay("bench", f"BATCHES={out}/resnet50-bs16", "MODEL=~/my models/tiny.onnx", QUICK)
    assert samples_benched(out) == 3
    assert owners(out) == {USER}
    assert list(host.home.glob(".cache/binfeed/kernel/*.o"))
