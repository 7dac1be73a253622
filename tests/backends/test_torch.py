"""The torch backend's precisions and layouts on the CPU, and its use of a GPU."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

from binfeed.commands.bench import BenchOptions
from binfeed.commands.validate import _port_backend
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import Remarks
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.backends.torch import TorchSession
from binfeed.runtime.models.kinds import find_model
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
        remark = " (emulated)" if session.info.emulated else ""
        assert (session.info.precision, output.dtype) == (float_type + remark, np.float32)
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
    assert _port_backend(model_of(Network()), options, remarks).name == "torch"
    assert "says nothing of an export" in remarks.notes[0]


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
        [said] = session.warnings[session.info.emulated :]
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
        (lambda batch: batch.flip(), "TypeError: flip"),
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
        assert (session.info.precision, session.info.emulated) == ("bfloat16 (emulated)", True)
    with opened(Network(), "cuda", precision="fp16") as session:
        assert (session.info.precision, session.info.emulated) == ("float16", False)


@pytest.mark.parametrize(("flags", "emulated"), [("avx2 f16c avx512f", True), ("avx2 avx512_bf16", False)])
def test_bfloat16_on_a_cpu_without_it_is_called_an_emulation(monkeypatch, flags, emulated):
    monkeypatch.setattr("binfeed.runtime.backends.devices._cpu_fact", lambda name: flags)
    with opened(Network(), precision="bf16") as session:
        assert session.info.emulated == bool(session.warnings) == emulated


@pytest.mark.filterwarnings("ignore")  # torch.ao is deprecated
def test_a_quantised_module_is_not_called_float32():
    module = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(8, 5)))
    with opened(module) as session:
        assert session.info.precision == "int8 and float32"


def test_another_gpu_leaves_the_first_alone(fake_cuda):
    with opened(Network(), "cuda:1") as session:
        session.measure_speed(named(session, batches(4)), 0)
    assert fake_cuda.device.torch_contexts == {1}


@pytest.fixture
def own():
    """Precisions that a model's own code has set, by operator."""
    backends = torch.backends
    own = {backends.cudnn.conv: "ieee", backends.cuda.matmul: "tf32", backends.mkldnn.matmul: "bf16"}
    for operator, precision in own.items():
        operator.fp32_precision = precision
    yield own
    backends.cudnn.allow_tf32, backends.cuda.matmul.allow_tf32 = True, False
    backends.mkldnn.matmul.fp32_precision = "none"


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_model_may_have_set_fp32_precision(fake_cuda, own, device, tf32):
    seen = []

    def forward(batch):
        seen.extend(operator.fp32_precision for operator in own)
        return batch

    with opened(Returning(forward), device, tf32=tf32) as session:
        session.main_output(batches(2)[0])
    assert {operator: operator.fp32_precision for operator in own} == own
    with_tf32 = {"cuda": ["tf32", "tf32", "ieee"], "cpu": ["ieee", "tf32", "ieee"]}[device]
    assert seen == (with_tf32 if tf32 else ["ieee"] * 3)


class WithPositions(torch.nn.Module):
    """It makes a tensor of its own, as XCiT does, whose device and type a saved program fixes."""

    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 5)

    def forward(self, batch):
        return self.head(batch + torch.arange(8, device=batch.device, dtype=torch.float32))


class Meta(Device):
    """PyTorch's device without data, which refuses a CPU's tensors as a GPU does."""

    def __str__(self):
        return "meta"


def saved(module, form):
    example = torch.zeros(2, 3, 8, 8)
    if form == "pt2":
        torch.export.save(torch.export.export(module.eval(), (example,)), "net.pt2")
        return find_model("net.pt2")
    traced = torch.jit.trace(module.eval(), example)
    (torch.jit.freeze(traced) if form == "frozen" else traced).save("net.pt")
    return find_model("net.pt").for_input("float32", (3, 8, 8))


@pytest.mark.parametrize(
    ("module", "form"), [(WithPositions(), "pt2"), (torch.nn.Linear(8, 5, bias=False), "frozen")]
)
def test_a_saved_program_is_loaded_for_its_device(module, form):
    with ExitStack() as stack:
        session = TorchSession(saved(module, form), Meta(), BackendOptions(), stack)
        output = session._module(torch.zeros(2, 3, 8, 8, device="meta"))
    assert (output.device.type, output.shape) == ("meta", (2, 3, 8, 5))


def test_a_trace_that_is_tied_to_the_cpu_lets_another_device_be_chosen():
    with ExitStack() as stack, pytest.raises(DeviceUnavailableError, match=r"not on meta.*--device cpu"):
        TorchSession(saved(WithPositions(), "trace"), Meta(), BackendOptions(), stack)


@pytest.mark.parametrize("form", ["pt2", "trace", "frozen"])
def test_a_saved_program_is_cast_or_plainly_refused(form):
    options, [batch] = BackendOptions(precision="bf16"), batches(2)
    refusal = pytest.raises(BinfeedError, match=r"float32 fixed in it, .* Leave --precision out")
    with refusal, open_session(saved(WithPositions(), form), backend="torch", device="cpu", options=options):
        pass
    if form != "frozen":
        module = torch.nn.Linear(8, 5)
        with open_session(saved(module, form), backend="torch", device="cpu", options=options) as session:
            expected = module.bfloat16()(torch.from_numpy(batch).bfloat16()).float().detach()
            np.testing.assert_allclose(session.main_output(batch), expected, atol=0.02)
