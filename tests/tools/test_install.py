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

from tools import setup_steps
from tools.setup_steps import SetupError, SetupLog, fill_once

PROJECT = f"""[project]
version = "{version("binfeed")}"
dependencies = ["tiny_core"]
optional-dependencies = {{ more = ["tiny_more"], gui = ["opencv_gui"], tensorrt = ["tiny_more"] }}
"""


def write_wheel(name, number, cv2_version_file=None):
    info = f"{name}-{number}.dist-info"
    with zipfile.ZipFile(f"{name}-{number}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")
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
    (packages / "borrowed.pth").write_text(f"{tmp_path / 'common'}\n{sysconfig.get_path('purelib')}\n")
    environment = os.environ | {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}

    def run(extra):
        command = [sys.executable, "-m", "tools.install", "my env", extra]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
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
