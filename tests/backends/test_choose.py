"""Only the list of GPUs is pretended. The runtimes are real, and really have no GPU to use."""

from unittest.mock import Mock

import numpy as np
import pytest

from binfeed.core.errors import BinfeedError, UsageError
from binfeed.runtime.backends import devices
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError, gpu_names, parse_device
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.onnx import import_onnxruntime
from tests.support.models import write_classifier

without_gpu = pytest.mark.skipif(bool(gpu_names()), reason="needs a machine without a GPU")


@pytest.fixture
def model():
    return find_model(str(write_classifier("m.onnx")))


@pytest.fixture
def unusable_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpu_names", lambda: ["Pretended GPU"])


def test_device_names():
    assert [parse_device(text) for text in ("cpu", "cuda", "CUDA:2")] == [Device(), Device(0), Device(2)]
    for text in ("gpu", "cuda:", "cuda:-1", "cpu:0", ""):
        with pytest.raises(UsageError, match="Use cpu, cuda or cuda:N"):
            parse_device(text)


@without_gpu
def test_auto_says_what_it_took(model, capsys):
    with open_session(model, backend="auto", device=None):
        assert (
            capsys.readouterr().err
            == "Note: Chose onnxruntime on cpu. TensorRT needs an NVIDIA GPU, and none is visible.\n"
        )


@pytest.mark.parametrize("backend", ["auto", "onnxruntime"])
def test_a_missing_gpu_is_an_error(model, backend):
    refused = pytest.raises(DeviceUnavailableError, match="There is no device cuda:99")
    with refused, open_session(model, backend=backend, device="cuda:99"):
        pass


@without_gpu
@pytest.mark.usefixtures("unusable_gpu")
class TestWithAnUnusableGpu:
    def test_onnx_runtime_s_silent_fallback_is_caught(self, model, monkeypatch):
        onnxruntime = import_onnxruntime()
        monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
        refused = pytest.raises(DeviceUnavailableError, match="could not start CUDA")
        with refused, open_session(model, backend="onnxruntime", device="cuda"):
            pass

    def test_auto_on_a_named_gpu_gives_each_backend_s_reason(self):
        model = find_model("resnet18", ModelOptions(untrained=True))
        refused = pytest.raises(
            DeviceUnavailableError, match=r"onnxruntime-gpu\[cuda,cudnn\]'\nPyTorch .* cannot use cuda:0"
        )
        with refused, open_session(model, backend="auto", device="cuda"):
            pass

    def test_an_open_device_goes_to_the_cpu_and_says_why(self, model, capsys):
        with open_session(model, backend="onnxruntime", device=None) as backend:
            assert backend.info.device == "cpu"
        assert "Chose onnxruntime on cpu. This build of ONNX Runtime has no CUDA" in capsys.readouterr().err


def test_a_provider_that_fails_while_running_is_not_replaced(model):
    failure = import_onnxruntime().capi._pybind_state.EPFail("the device fell off the bus")
    with open_session(model, backend="onnxruntime", device="cpu") as backend:
        backend._session._sess = Mock(wraps=backend._session._sess, run=Mock(side_effect=failure))
        with pytest.raises(BinfeedError, match="fell off the bus"):
            backend.main_output(np.zeros((1, 3, 8, 8), "float32"))
