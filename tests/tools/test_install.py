"""Make's installer, with real pip and a checkout whose dependencies are tiny local wheels."""

import contextlib
import ctypes.util
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.support.stub_driver import stub_driver
from tools import setup_steps
from tools.install import Environment
from tools.setup_steps import SetupError, SetupLog, fill_once

pytestmark = pytest.mark.integration

PROJECT = f"""[project]
version = "{version("binfeed")}"
dependencies = ["tiny_core"]
optional-dependencies = {{ more = ["tiny_more"], gui = ["opencv_gui"], tensorrt = ["tiny_more"] }}
"""


def write_wheel(name, number, cv2_version_file=None, *, module=None):
    """`module` is the name of a one-line module, which holds the wheel's name and number."""
    info = f"{name}-{number}.dist-info"
    with zipfile.ZipFile(f"{name}-{number}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
        if module:
            wheel.writestr(f"{module}.py", f"{name} {number}")
        if cv2_version_file:
            wheel.writestr("cv2/__init__.py", "")
            wheel.writestr("cv2/version.py", cv2_version_file)


@pytest.fixture
def install(tmp_path):
    shutil.copytree(Path(__file__).parents[2] / "tools", "tools")
    Path("common/binfeed").mkdir(parents=True)
    Path("common/binfeed/__init__.py").touch()
    Path("pyproject.toml").write_text(PROJECT)
    Path("requirements.txt").write_text("tiny_core==1\n")
    # The environment borrows pip and binfeed's metadata from this one, which is quick.
    venv.create("my env", symlinks=True)
    [packages] = Path("my env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{tmp_path / 'common'}\n")
    for pattern in ("pip", "binfeed-*.dist-info"):
        [borrowed] = Path(sysconfig.get_path("purelib")).glob(pattern)
        Path("common", borrowed.name).symlink_to(borrowed)
    environment = os.environ | {
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": str(tmp_path),
        "PIP_CONFIG_FILE": os.devnull,
    }

    def run(extra, driver=None, capability=90):
        command = [sys.executable, "-m", "tools.install", "my env", extra]
        variables = environment | (stub_driver(tmp_path, driver, capability) if driver else {})
        result = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert result.stdout == ""
        return result.returncode, result.stderr, sorted(path.stem for path in packages.glob("*.dist-info"))

    return run


def test_installs_pinned_versions_once_and_carries_on_after_a_failure(install):
    code, said, installed = install("core")
    assert (code, installed) == (1, [])
    assert "run make again" in said
    assert "my env/setup-core.log" in said
    assert Path("my env/setup-core.log").read_text().splitlines()[-1] in said

    for wheel in (("tiny_core", 1), ("tiny_core", 2), ("tiny_more", 1)):
        write_wheel(*wheel)
    code, said, installed = install("core")
    assert (code, installed) == (0, ["tiny_core-1"])
    assert [line for line in said.splitlines() if not line.startswith("  ")] == [
        "Installing binfeed's core packages, once. The log is my env/setup-core.log."
    ]
    assert "Successfully installed" in Path("my env/setup-core.log").read_text()
    Path("requirements.txt").touch()
    assert install("core") == (0, "", ["tiny_core-1"])
    assert install("more")[::2] == (0, ["tiny_core-1", "tiny_more-1"])

    Path("requirements.txt").write_text("tiny_core==2\n")
    assert install("core")[::2] == (0, ["tiny_core-2", "tiny_more-1"])


def test_the_pinned_headless_opencv_replaces_any_other_and_stays(install):
    Path("requirements.txt").write_text("opencv_python_headless==4\n")
    write_wheel("tiny_core", 1)
    write_wheel("tiny_more", 1)
    write_wheel("opencv_gui", 4, "headless = False")
    write_wheel("opencv_python_headless", 4, "headless = 4")
    write_wheel("opencv_python_headless", 5, "headless = 5")
    for extra in ("gui", "more"):
        assert install(extra)[0] == 0
        [file] = Path("my env").glob("lib/*/site-packages/cv2/version.py")
        assert file.read_text() == "headless = 4"


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="this machine has NVIDIA's driver")
def test_tensorrt_is_not_downloaded_without_a_driver(install):
    write_wheel("tiny_core", 1)
    write_wheel("tiny_more", 1)
    code, said, installed = install("tensorrt")
    assert (code, len(said.splitlines()), installed) == (1, 1, [])
    assert "needs NVIDIA's driver" in said


@pytest.fixture
def on_gpu_server(install):
    """The same installer, for a project whose packages have the GPU's names. It gives a module's text."""
    Path("pyproject.toml").write_text(
        PROJECT.replace("tiny_core", "onnxruntime>=1").replace(
            'tensorrt = ["tiny_more"]', 'tensorrt = ["tensorrt"]'
        )
    )
    Path("requirements.txt").write_text("onnxruntime==99\nonnxruntime-gpu==99\ntensorrt==11\n")
    write_wheel("tiny_more", 1)
    for name, number in (("onnxruntime", 99), ("onnxruntime_gpu", 99), ("onnxruntime_gpu", "1.26.0")):
        write_wheel(name, number, module="onnxruntime")
    return lambda: next(Path("my env").glob("lib/*/site-packages/onnxruntime.py")).read_text()


def test_a_new_driver_gets_the_gpu_build_for_good_and_goes_on_without_tensorrt(install, on_gpu_server):
    assert install("core", 13000)[::2] == (0, ["onnxruntime-99"])
    code, said, installed = install("gpu-once", 13000)
    assert (code, installed, on_gpu_server()) == (0, ["onnxruntime_gpu-99"], "onnxruntime_gpu 99")
    assert "No matching distribution found for tensorrt-cu13==11" in said
    assert "Going on without TensorRT" in said.splitlines()[-1]
    assert install("core", 13000)[1] == ""
    assert install("more")[2] == ["onnxruntime_gpu-99", "tiny_more-1"]
    assert on_gpu_server() == "onnxruntime_gpu 99"

    write_wheel("tensorrt_cu13", 11)
    assert install("gpu-once", 13000)[1] == said.splitlines(keepends=True)[-1]
    assert "tensorrt_cu13-11" in install("gpu", 13000)[2]
    assert install("gpu-once", 13000)[:2] == (0, "")


def test_a_failed_download_leaves_the_plain_build(install, on_gpu_server):
    install("core")
    Path("onnxruntime_gpu-99-py3-none-any.whl").unlink()
    assert install("onnxruntime-gpu", 13000)[::2] == (1, ["onnxruntime-99"])
    assert on_gpu_server() == "onnxruntime 99"


def test_an_older_driver_gets_cuda_12_and_a_login_node_keeps_it(install, on_gpu_server):
    write_wheel("tensorrt_cu12", 11)
    code, said, installed = install("gpu", 12020)
    assert (code, installed) == (0, ["onnxruntime_gpu-1.26.0", "tensorrt_cu12-11"])
    assert "is for CUDA 12" in said.splitlines()[0]
    assert install("onnxruntime-gpu")[1] == install("gpu", 13000)[1] == ""


def test_a_v100_on_a_new_driver_gets_cuda_12_without_tensorrt(install, on_gpu_server):
    write_wheel("tensorrt_cu12", 11)
    code, said, installed = install("gpu", 13000, capability=70)
    assert (code, installed) == (0, ["onnxruntime_gpu-1.26.0"])
    assert "TensorRT needs a Turing GPU" in said


def test_a_driver_that_is_too_old_is_named_before_any_download(install, on_gpu_server):
    for extra, expected in (("gpu", 0), ("tensorrt", 1)):
        code, said, installed = install(extra, 11040)
        assert (code, len(said.splitlines()), installed) == (expected, 1, [])
        assert "needs NVIDIA's driver 525 or newer" in said


@pytest.mark.parametrize(("version", "is_used"), [("10.13.3.9", True), ("8.6.2", False)])
def test_a_systems_own_tensorrt_is_used_if_it_is_new_enough(tmp_path, version, is_used):
    for name in ("system", "my env"):
        venv.create(name, symlinks=name != "system")
    [system] = Path("system").glob("lib/*/site-packages")
    for name, text in (("tensorrt", f"__version__ = {version!r}"), ("other", "")):
        (system / name).mkdir()
        (system / name / "__init__.py").write_text(text)
    environment = Environment(Path("my env"))
    environment.system_python = tmp_path / "system/bin/python"
    assert environment._link_system_tensorrt() == is_used
    for name, expected in (("tensorrt", is_used), ("other", False)):
        imported = subprocess.run([environment.python, "-c", f"import {name}"], capture_output=True)
        assert (imported.returncode == 0) == expected


def test_a_long_step_shows_how_far_it_has_come(monkeypatch):
    """The step goes on until its progress has been shown."""
    download = """
import os, pathlib, time
pathlib.Path(os.environ["TMPDIR"], "big.whl").write_bytes(bytes(3_000_000))
print(*range(100), "Downloading https://example.com/a/big.whl (9 MB)", sep="\\n", flush=True)
for _ in range(3000):
    if "3 MB fetched: Downloading big.whl (9 MB)" in pathlib.Path("shown").read_text():
        raise SystemExit
    time.sleep(0.01)
raise SystemExit(1)
"""
    for name in ("POLL_S", "FIRST_LINE_S", "LONGEST_GAP_S"):
        monkeypatch.setattr(setup_steps, name, 0.05)
    with Path("shown").open("w") as shown, contextlib.redirect_stderr(shown):
        SetupLog(Path("log")).run(sys.executable, "-c", download, way_out="No progress was shown.")
    assert "\n50\n" in Path("log").read_text()
    assert "\n50\n" not in Path("shown").read_text()


def test_a_folder_is_filled_once_and_never_by_halves():
    def fill(folder, log):
        folder.mkdir()
        log.run("sh", "-c", "seq 100; test -e online", way_out="Go online.")

    with pytest.raises(SetupError, match=r"share/x-1.0.log, ends:\n  89\n(?s:.*)  100\nGo online"):
        fill_once(Path("share/x-1.0"), fill, "this test")
    assert not Path("share/x-1.0").exists()
    Path("online").touch()
    fill_once(Path("share/x-1.0"), fill, "this test")
    Path("online").unlink()
    fill_once(Path("share/x-1.0"), fill, "this test")
    assert Path("share/x-1.0").is_dir()
