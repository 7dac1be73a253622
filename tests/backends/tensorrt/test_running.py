"""What holds on the double and on real hardware alike."""

from contextlib import closing
from itertools import islice

import numpy as np
import pytest
from onnx import helper

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.tensorrt.cuda import CudaError, open_cuda
from tests.support.engines import (
    SAMPLE,
    assert_logits,
    batches,
    named,
    opened,
    outputs_of,
    profile,
    write_three_outputs,
)
from tests.support.models import write_classifier, write_graph


@pytest.fixture
def engine(gpu):
    return gpu.build(write_classifier("m.onnx"), profile(1, 4))


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_each_batch_gets_its_own_output(gpu, engine, cuda_graph):
    given = batches(4, 4, 4, 4, 4, 1, 4, 3, 4, 4, 4, 4)
    with opened(gpu, engine, batch_sizes=[4], cuda_graph=cuda_graph) as backend:
        assert (backend.info.name, backend.info.device) == ("tensorrt", "cuda:0")
        assert backend.info.versions["tensorrt"] == gpu.trt.__version__
        assert str(backend.input) == "float32[N,3,8,8]"
        overlapped, singly = list(outputs_of(backend, given)), list(map(backend.main_output, given))
        assert backend.used_cuda_graph() == (cuda_graph and gpu.adapter == "cuda-bindings")
    assert_logits(overlapped, given)  # after the pinned memory has gone
    assert_logits(singly, given)


def test_any_array_order_is_taken(gpu, engine):
    [batch] = batches(4)
    given = [np.asfortranarray(batch), batch[::-2], np.broadcast_to(batch[0], batch.shape)]
    with opened(gpu, engine) as backend:
        assert_logits(outputs_of(backend, given), given)


def test_several_profiles_with_gaps_between_them(gpu):
    engine = gpu.build(write_classifier("m.onnx"), profile(2, 3), profile(6, 8), profile(16, 16))
    given = batches(8, 8, 8, 1, 16, 16, 16, 4, 3, 9, 2)
    with opened(gpu, engine) as backend:
        assert_logits(outputs_of(backend, given), given)
        nearest = [backend.nearest_batch_size(size, SAMPLE) for size in (1, 3, 4, 7, 9, 99)]
        assert nearest == [2, 3, 6, 7, 16, 16]
        with pytest.raises(BinfeedError, match=r"takes \[2..3,3,8,8\], .*\[16,3,8,8\], and not \[17,3,8,8\]"):
            backend.main_output(*batches(17))


def test_a_fixed_batch_pads_a_short_one(gpu):
    given = batches(4, 4, 4, 1)
    with opened(gpu, gpu.build(write_classifier("m.onnx", batch=4)), batch_sizes=[16]) as backend:
        assert backend.input.shape == (4, *SAMPLE)
        assert_logits(outputs_of(backend, given), given)


def test_padding_is_zeros_and_not_an_earlier_batch(gpu):
    nodes = [
        helper.make_node("ReduceSum", ["input", "axes"], ["total"]),
        helper.make_node("Add", ["input", "total"], ["out"]),
    ]
    tensor = ("float32", [4, 2])
    write_graph(
        "m.onnx", nodes, inputs={"input": tensor}, outputs={"out": tensor}, weights={"axes": np.array([0])}
    )
    with opened(gpu, gpu.build("m.onnx")) as backend:
        assert [backend.main_output(np.ones((rows, 2), "float32"))[0, 0] for rows in (4, 1)] == [5, 2]


def test_dimensions_beside_the_batch_may_vary(gpu):
    tensor = ("float32", ["batch", "width"])
    write_graph(
        "m.onnx", [helper.make_node("Neg", ["x"], ["y"])], inputs={"x": tensor}, outputs={"y": tensor}
    )
    engine = gpu.build("m.onnx", {"x": [(1, 2), (2, 4), (2, 4)]}, {"x": [(1, 8), (2, 9), (2, 9)]})
    given = [np.full((2, width), width, "float32") for width in (2, 9, 9, 4, 8)]
    with opened(gpu, engine, batch_sizes=[2]) as backend:
        assert [output.tolist() for output in outputs_of(backend, given)] == [(-x).tolist() for x in given]
        with pytest.raises(BinfeedError, match=r"and not \[2,6\]"):
            backend.main_output(np.zeros((2, 6), "float32"))


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
def test_other_input_types(gpu, dtype):
    given = batches(4, 3, dtype=dtype)
    with opened(gpu, gpu.build(write_classifier("m.onnx", dtype=dtype), profile(1, 4))) as backend:
        assert_logits(outputs_of(backend, given), given)
        with pytest.raises(BinfeedError, match=rf"takes {dtype}\[N,3,8,8\], and was given float32"):
            backend.main_output(*batches(4))


def test_one_of_several_outputs(gpu):
    engine, [batch] = gpu.build(write_three_outputs(), profile(1, 4)), batches(3)
    rows = batch.reshape(3, -1)
    for options, expected in (
        ({}, rows),
        ({"last_output": True}, -rows),
        ({"output_name": "index"}, rows.argmax(axis=1, keepdims=True)),
    ):
        with opened(gpu, engine, **options) as backend:
            np.testing.assert_array_equal(backend.main_output(batch), expected)
    refused = pytest.raises(BinfeedError, match=r"no output 'prob'. Name one of its own: .*negated")
    with refused, opened(gpu, engine, output_name="prob"):
        pass


def test_every_output_comes_back_without_its_padding(gpu):
    engine, given = gpu.build(write_three_outputs(), profile(3, 4)), batches(4, 4, 4, 1, 3)
    with opened(gpu, engine) as backend:
        answers = list(backend.run_each(named(backend, given)))
    for outputs, batch in zip(answers, given, strict=True):
        rows = batch.reshape(len(batch), -1)
        assert list(outputs) == ["rows", "index", "negated"]
        np.testing.assert_equal(
            outputs, {"rows": rows, "index": rows.argmax(1, keepdims=True), "negated": -rows}
        )


def test_the_backend_goes_on_after_a_pass_that_was_left_or_failed(gpu, engine):
    given = batches(4, 4, 4, 4)
    with opened(gpu, engine) as backend:
        with closing(outputs_of(backend, given)) as outputs:
            next(outputs)
            with pytest.raises(RuntimeError, match="busy"):
                backend.main_output(given[0])
        with pytest.raises(BinfeedError, match="and not"):
            list(outputs_of(backend, batches(4, 4, 5)))
        assert_logits(outputs_of(backend, given), given)
        abandoned = outputs_of(backend, given)
        next(abandoned)
    abandoned.close()


def test_device_events_time_each_stage(gpu, engine):
    with opened(gpu, engine) as backend, closing(backend.trace(named(backend, batches(4)))) as tracing:
        traces = list(islice(tracing, 9))
    assert all(min(trace) >= 0 and trace.compute > 0 for trace in traces)
    assert sum(trace.interval for trace in traces) >= sum(trace.compute for trace in traces) * 0.99


@pytest.mark.parametrize("share", [0.5, 0.99])
def test_a_truncated_engine(gpu, engine, share):
    engine.write_bytes(engine.read_bytes()[: int(engine.stat().st_size * share)])
    with pytest.raises(BinfeedError, match=r"m\.engine: it is truncated or damaged"), opened(gpu, engine):
        pass


def test_running_out_of_memory_is_told_and_harms_nothing_later(gpu, engine):
    refused = pytest.raises(CudaError, match=r"out of memory\. Use a smaller batch size")
    with open_cuda(Device(0), gpu.adapter) as cuda, refused, cuda.device_memory(1 << 44):
        pass
    with opened(gpu, engine) as backend:
        assert_logits(outputs_of(backend, batches(4)), batches(4))


def test_a_device_or_a_dla_core_that_is_not_there(gpu, engine):
    with pytest.raises(BinfeedError, match="There is no device cuda:99"), opened(gpu, engine, "cuda:99"):
        pass
    with pytest.raises(BinfeedError, match="There is no DLA core 9"), opened(gpu, engine, dla_core=9):
        pass
