import gc
import os
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from binfeed.cli.main import main
from tests.support.fake_gpu.fixtures import fake_gpu, gpu, one_fake_gpu  # noqa: F401
from tests.support.fake_gpu.runtimes import cuda, fake_cuda  # noqa: F401
from tests.support.resnet18 import resnet18  # noqa: F401

# Test processes share the cores, and torch's idle threads would spin on them.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A job that was started in the background ignores Ctrl-C, and so would every command that a test starts.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# With torch and OpenMMLab loaded, a full collection takes long, and by default they are a tenth of the time.
gc.set_threshold(50_000, 20, 100)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_TEST_DATA = Path(os.environ["BINFEED_TEST_DATA"]).resolve() if os.environ.get("BINFEED_TEST_DATA") else None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if {"resnet18", "cluster"} & set(item.fixturenames):
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BINFEED_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def _one_thread_for_a_model():
    """Keep models off the other test processes' cores. A backend takes all, whatever OMP_NUM_THREADS is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("binfeed.runtime.backends.session.usable_cores", lambda: 1)
        yield


@pytest.fixture(scope="session", autouse=True)
def _brief_timings_in_quantize():
    """It has no --time-budget, and would time each tiny model for a second."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("binfeed.commands.quantize._TIME_BUDGET_S", 0)
        yield


@pytest.fixture(autouse=True)
def _own_working_folder(tmp_path, monkeypatch):
    """Some commands write to the current folder by default."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def run():
    """Call the binfeed command in this process. `ok` is whether it must succeed, or None for either."""

    def invoke(*args, ok=True, env=None):
        result = CliRunner().invoke(main, list(map(str, args)), env=env, catch_exceptions=False)
        assert ok in (None, result.exit_code == 0), result.output
        return result

    return invoke


def _real_data(name):
    if _TEST_DATA is None:
        pytest.skip("needs real data: set BINFEED_TEST_DATA, as docs/testing.md describes")
    assert (_TEST_DATA / name).is_dir(), f"BINFEED_TEST_DATA has no {name} folder"
    return _TEST_DATA / name


@pytest.fixture(scope="session")
def photos():
    return _real_data("photos")


@pytest.fixture(scope="session")
def yolox_nano():
    if not (path := os.environ.get("BINFEED_TEST_YOLOX")):
        pytest.skip("needs YOLOX-nano: set BINFEED_TEST_YOLOX, as docs/testing.md describes")
    return Path(path)


@pytest.fixture(scope="session")
def coco():
    return _real_data("coco")


@pytest.fixture(scope="session")
def pngsuite():
    return _real_data("pngsuite")


@pytest.fixture(scope="session")
def videos():
    return _real_data("videos")
