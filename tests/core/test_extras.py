import sys
from pathlib import Path

import pytest

from binfeed.core import extras
from binfeed.core.errors import BinfeedError

REPAIR = "pip install --force-reinstall --no-deps 'opencv-python-headless<5'"


@pytest.fixture
def other_cv2(monkeypatch, tmp_path):
    """Puts a cv2 with this source ahead of the installed one, as a broken install would."""
    extras.import_cv2("This")  # so that the real one is what gets restored

    def install(source):
        Path("cv2.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, "cv2")

    return install


def test_the_installed_opencv_is_accepted():
    assert extras.import_cv2("This").__version__.startswith("4.")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ImportError('libGL.so.1: cannot open shared object file')", "libGL.so.1"),
        ("", "does not load"),
        ("__version__ = '5.0.0'", "5.0.0 gives other bytes"),
    ],
)
def test_an_unfit_opencv_comes_with_its_repair(other_cv2, source, cause):
    other_cv2(source)
    with pytest.raises(BinfeedError, match=cause) as caught:
        extras.import_cv2("This")
    assert str(caught.value).endswith(REPAIR)


def test_opencv_5_will_do_where_it_computes_nothing(other_cv2):
    other_cv2("__version__ = '5.0.0'")
    assert extras.import_cv2("This", same_bytes=False).__version__ == "5.0.0"


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mmengine", None)
    with pytest.raises(BinfeedError, match=r"pip install '\.\[openmmlab\]'"):
        extras.require_extra("openmmlab", "This")


def test_an_installer_is_asked_once_for_an_extra_and_what_it_installs_is_found(monkeypatch, tmp_path):
    asked = []

    def install(extra):
        asked.append(extra)
        Path("newly_installed.py").touch()

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(extras._MODULES, "new", ("newly_installed",))
    with extras.installing_extras(install):
        assert not extras.has_extra("new")
        for extra in ("new", "new", "parquet"):  # parquet is here, but its pins may have changed
            extras.require_extra(extra, "This")
    extras.require_extra("opencv", "This")
    assert asked == ["new", "parquet"]


def test_tensorrt_is_installed_only_on_request(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    asked = []
    with extras.installing_extras(asked.append):
        with pytest.raises(BinfeedError, match="needs the"):
            extras.require_extra("tensorrt", "This")
        assert asked == []
        extras.request_extra("tensorrt")
    assert asked == ["tensorrt"]
