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
