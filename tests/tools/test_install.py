"""Make's installer, with real pip and a checkout whose dependencies are tiny local wheels."""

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
        command = [sys.executable, "tools/install.py", "my env", extra]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.stdout == ""
        return result.returncode, result.stderr, sorted(path.stem for path in packages.glob("*.dist-info"))

    return run


def test_installs_pinned_versions_once_and_carries_on_after_a_failure(install):
    code, said, installed = install("core")
    assert (code, installed) == (1, [])
    assert "run make again" in said

    for wheel in (("tiny_core", 1), ("tiny_core", 2), ("tiny_more", 1)):
        write_wheel(*wheel)
    assert install("core")[::2] == (0, ["tiny_core-1"])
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
