"""The torch backend's precisions and layouts on the CPU, and its use of a GPU."""

import numpy as np
import pytest
import torch

from binfeed.backends.choose import open_session
from binfeed.backends.devices import Device, DeviceUnavailableError
from binfeed.backends.session import BackendOptions
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.tasks.bench import BenchOptions
from binfeed.tasks.validate import _deployed_backend
from tests.support.engines import batches, named
from tests.support.torch_modules import Returning, model_of


class Network(torch.nn.Module):
    """It notes what its convolution gives, and torch's settings at that time."""

    def __init__(self, flatten=torch.Tensor.reshape):
        super().__init__()
        torch.manual_seed(0)
        self.conv, self.norm, self.head = (
            torch.nn.Conv2d(3, 4, 3),
            torch.nn.BatchNorm2d(4),
            torch.nn.Linear(144, 5),
        )
        self.flatten = flatten

    def forward(self, batch):
        maps, backends = self.conv(batch), torch.backends
        self.seen = maps.dtype, maps.is_contiguous(memory_format=torch.channels_last)
        self.settings = backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32, backends.cudnn.benchmark
        return self.head(self.flatten(self.norm(maps), len(batch), -1))


def opened(network, device="cpu", dtype="float32", **options):
    return open_session(
        model_of(network, dtype), backend="torch", device=device, options=BackendOptions(**options)
    )


def assert_computes_in(precision, device, dtype="float32"):
    float_type, rounding = {"fp16": ("float16", 2**-11), "bf16": ("bfloat16", 2**-8)}[precision]
    network, [batch] = Network(), batches(3, dtype=dtype)
    with opened(Network(), dtype=dtype) as session:
        expected = session.main_output(batch)
    with opened(network, device, dtype, precision=precision) as session:
        output = session.main_output(batch)
        assert (session.info.precision, output.dtype) == (float_type, np.float32)
    assert network.seen == (getattr(torch, float_type), True)
    assert rounding / 50 < np.linalg.norm(output - expected) / np.linalg.norm(expected) < rounding * 10


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_narrower_precision_is_what_the_network_computes_in(precision, dtype):
    assert_computes_in(precision, "cpu", dtype)


def test_validate_takes_torch_where_only_torch_has_the_precision():
    options, remarks = (
        BenchOptions(backend_options=BackendOptions(precision="bf16"), time_budget_s=0),
        Remarks(),
    )
    assert _deployed_backend(model_of(Network()), options, remarks).name == "torch"
    assert "says nothing of an export" in remarks.warnings[0]


def test_float32_on_the_cpu_is_the_plain_module():
    network, [batch] = Network(), batches(3)
    with opened(network) as session, torch.no_grad():
        np.testing.assert_array_equal(session.main_output(batch), Network().eval()(torch.from_numpy(batch)))
        assert (session.info.precision, network.seen) == ("float32", (torch.float32, False))
        assert session.measure_speed(named(session, [batch]), 0).gpu is None


def test_a_model_that_refuses_channels_last_runs_without():
    network = Network(flatten=torch.Tensor.view)
    with opened(network, precision="bf16") as session:
        assert [session.main_output(batch).shape for batch in batches(2, 3)] == [(2, 5), (3, 5)]
        [said] = session.warnings
    assert "fails with channels last, so it runs without" in said
    assert network.seen == (torch.bfloat16, False)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_a_narrower_precision_on_a_gpu(cuda, precision):
    assert_computes_in(precision, "cuda")


@pytest.mark.parametrize("tf32", [True, False])
def test_tf32_covers_matrix_products_too_and_is_put_back(cuda, tf32):
    network, [batch] = Network(), batches(3)
    with opened(Network()) as session:
        expected = session.main_output(batch)
    with opened(network, "cuda", tf32=tf32) as session:
        np.testing.assert_allclose(session.main_output(batch), expected, atol=0.01 if tf32 else 1e-4)
        assert ("TF32" in session.info.precision) == (tf32 and Device(0).has_tf32())
    assert network.settings == (tf32, tf32, True)
    backends = torch.backends
    assert (backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32) == (True, False)
    assert not backends.cudnn.benchmark


def test_two_open_sessions_each_keep_their_own_tf32(cuda):
    port, reference, [batch] = Network(), Network(), batches(3)
    with opened(port, "cuda") as first, opened(reference, "cuda", tf32=False) as second:
        first.main_output(batch)
        second.main_output(batch)
    assert (port.settings[:2], reference.settings[:2]) == ((True, True), (False, False))


def test_device_events_time_each_stage(cuda):
    with opened(Network(), "cuda") as session:
        speed = session.measure_speed(named(session, batches(4, 4)), 0)
    stages = [speed.gpu.h2d_ms.mean, speed.gpu.compute_ms.mean, speed.gpu.d2h_ms.mean]
    assert min(stages) > 0
    assert speed.latency_ms.mean == pytest.approx(sum(stages))
    assert speed.throughput <= 4 * 1000 / stages[1] * 1.01


def test_two_batches_are_in_flight_as_for_tensorrt(fake_cuda):
    with opened(Network(), "cuda") as session:
        fake_cuda.device.calls.clear()
        speed = session.measure_speed(named(session, batches(4)), 0)
    assert speed.gpu.medians[:3] == [1, 3, 0.5]
    assert speed.throughput == pytest.approx(5 * 4 / (1 + 5 * 3 + 0.5) * 1000)
    assert fake_cuda.device.calls[:7] == ["h2d", "compute", "d2h"] * 2 + ["host wait"]


@pytest.mark.parametrize(
    ("forward", "said"),
    [
        (lambda batch, mask: batch, "TypeError: .*'mask'"),
        (lambda batch: {}["scores"], "KeyError: scores"),
        (lambda batch: batch.tolist(), "returns no tensor"),
    ],
)
def test_a_fault_in_a_modules_own_code_is_one_message(forward, said):
    with opened(Returning(forward), "cpu") as session, pytest.raises(BinfeedError, match=said):
        session.main_output(batches(4)[0])


def test_a_fault_while_timing_is_one_message(fake_cuda):
    with opened(Network(), "cuda") as session:
        fake_cuda.device.fail("host wait", torch.OutOfMemoryError("CUDA out of memory"))
        with pytest.raises(BinfeedError, match=r"failed on float32\[4,3,8,8\]: CUDA out of memory"):
            session.measure_speed(named(session, batches(4)), 0)


def test_a_gpu_without_kernels_is_passed_over(fake_cuda, capsys):
    fault = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    fake_cuda.device.fail("compute", fault)
    with opened(Network(), None) as session:
        assert session.info.device == "cpu"
    assert "cannot use cuda:0: CUDA error: no kernel image" in capsys.readouterr().err
    fake_cuda.device.fail("compute", fault)
    with pytest.raises(DeviceUnavailableError), opened(Network(), "cuda"):
        pass


def test_bfloat16_before_ampere_is_called_an_emulation(fake_cuda):
    fake_cuda.device.compute_capability = (7, 5)
    with opened(Network(), "cuda", precision="bf16") as session:
        assert "no bfloat16 arithmetic" in session.warnings[0]
