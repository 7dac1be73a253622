"""Outputs whose length depends on the picture, on each backend."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx.parser import parse_model

from binfeed.core.errors import BinfeedError
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.live import live_model
from tests.support.detectors import boxes_in, pictures, runner_of, running, write_detector
from tests.support.fake_gpu import context
from tests.support.sets import write_arrays
from tests.support.torch_modules import Returning, model_of

each_kind = pytest.mark.parametrize(
    "kind", ["onnxruntime", "emulated", "cuda", "openvino", "tensorrt", "torch", "function"]
)


def unbatched(batch):
    return {"boxes": boxes_in(batch), "scores": boxes_in(batch)[:, 1]}


def batched(batch):
    rows = batch.reshape(len(batch), -1, 4)
    boxes = rows[:, (rows[..., 0] > 0).any(0)]
    peak = (torch if torch.is_tensor(batch) else np).amax(rows[..., 0], 1)
    return {"boxes": boxes, "scores": boxes[..., 1], "peak": peak}


def of_function(kind, function):
    return model_of(Returning(function)) if kind == "torch" else live_model(function)


@pytest.fixture
def detector(request, kind):
    """Make a runner of the tiny detector on `kind`, and a set whose samples have `counts` boxes."""
    if fixture := {"cuda": "fake_cuda", "tensorrt": "one_fake_gpu"}.get(kind):
        request.getfixturevalue(fixture)
    backend = "onnxruntime" if kind in ("emulated", "cuda") else kind
    choices = {"emulated": {"precision": "fp16"}, "cuda": {"device": "cuda"}}.get(kind, {})

    def make(counts, batch_size, *, batch_axis):
        batch_set = write_arrays(Path("set"), pictures(*counts))
        if kind in ("torch", "function"):
            model = of_function(kind, batched if batch_axis else unbatched)
        else:
            model = find_model(write_detector(batch_axis=batch_axis))
        return runner_of(model, batch_set, backend, batch_size, any_length=True, **choices), batch_set

    return make


@each_kind
@pytest.mark.parametrize("counts", [(1, 0, 5), (0, 1, 5), (4, 1, 0)])
def test_a_batch_of_one_gives_an_output_the_axis_that_it_lacks(detector, counts):
    runner, batch_set = detector(counts, 1, batch_axis=False)
    with running(runner, batch_set) as (examples, answers):
        assert runner.speed(1, None).throughput > 0
    np.testing.assert_equal(examples, unbatched(pictures(*counts)[:1]))
    for answer, sample in zip(answers, pictures(*counts), strict=True):
        np.testing.assert_equal(answer, {name: each[None] for name, each in unbatched(sample).items()})
    assert not runner.unstored_outputs


@each_kind
@pytest.mark.parametrize(("batch_size", "counts"), [(1, (4, 1, 0)), (1, (1, 4)), (2, (1, 1, 0, 0, 3, 7, 2))])
def test_outputs_keep_their_axes_whatever_their_length(detector, batch_size, counts):
    runner, batch_set = detector(counts, batch_size, batch_axis=True)
    with running(runner, batch_set) as (examples, answers):
        assert [each.shape for each in examples.values()] == [(counts[0], 4), (counts[0],), ()]
    for answer, batch in zip(answers, batch_set.read(batch_size), strict=True):
        np.testing.assert_equal(answer, batched(batch.data))
        assert [each.ndim for each in answer.values()] == [3, 2, 1]


@each_kind
@pytest.mark.parametrize("counts", [(3, 4), (1, 1, 3, 4)], ids=["at once", "after a row each by chance"])
def test_a_larger_batch_without_that_axis_is_refused(detector, counts):
    message = r"output boxes of .* is float32\[7,4\] for a batch of 2, .* Pass --batch-size 1\.$"
    with pytest.raises(BinfeedError, match=message), running(*detector(counts, 2, batch_axis=False)):
        pass


def test_tensorrt_gives_them_without_a_cuda_graph(gpu):
    batch_set = write_arrays(Path("set"), pictures(2, 1, 0, 0, 9, 3, 1))
    model = find_model(write_detector(batch_axis=True))
    runner = runner_of(model, batch_set, "tensorrt", 2, any_length=True, cuda_adapter=gpu.adapter)
    with running(runner, batch_set) as (_, answers):
        assert not runner.speed(2, None).gpu.cuda_graph
        runner.review()
    np.testing.assert_equal(answers, [batched(batch.data) for batch in batch_set.read(2)])
    assert not [each for each in runner.remarks.warnings if "CUDA graph" in each]


@pytest.mark.parametrize("kind", ["tensorrt"])
def test_tensorrt_never_writes_beyond_its_buffers(detector, monkeypatch):
    monkeypatch.setattr(context, "_MOST_LENGTH", 4)
    with (
        pytest.raises(BinfeedError, match="no memory for boxes"),
        running(*detector((4, 5), 1, batch_axis=False)),
    ):
        pass


@pytest.mark.parametrize("kind", ["torch", "function"])
def test_a_dict_for_each_picture_is_padded_and_counted(kind):
    def detect(batch):
        found = map(boxes_in, batch)
        return [
            {"labels": each[:, 2] > 0, "masks": each, "boxes": each, "scores": each[:, 1]} for each in found
        ]

    batch_set = write_arrays(Path("set"), pictures(1, 3, 0, 0, 2))
    runner = runner_of(of_function(kind, detect), batch_set, kind, 2, any_length=True)
    with running(runner, batch_set) as (_, answers):
        assert [each["count"].tolist() for each in answers] == [[1, 3], [0, 0], [2]]
    for answer, batch in zip(answers, batch_set.read(2), strict=True):
        boxes = batched(batch.data)["boxes"]
        assert list(answer) == ["boxes", "scores", "labels", "count"]
        np.testing.assert_equal(list(answer.values())[:3], [boxes, boxes[..., 1], boxes[..., 2] > 0])
        assert answer["count"].dtype == np.int64
    assert runner.unstored_outputs == ["masks"]
    assert "masks is none of a detector's" in runner.caveats[0].text


def test_a_function_may_give_lists_but_as_many_scores_as_boxes():
    def detect(batch):
        return [{"boxes": boxes_in(batch).tolist(), "scores": [0.5][: len(boxes_in(batch))], "labels": [7]}]

    batch_set = write_arrays(Path("set"), pictures(1, 2))
    runner = runner_of(live_model(detect), batch_set, "function", 1, any_length=True)
    with (
        pytest.raises(BinfeedError, match="another number of scores than of boxes"),
        running(runner, batch_set),
    ):
        pass


@pytest.mark.parametrize("backend", ["onnxruntime", "tensorrt"])
def test_without_a_decoder_the_way_out_names_one(one_fake_gpu, backend):
    batch_set = write_arrays(Path("set"), pictures(3, 4))
    runner = runner_of(find_model(write_detector(batch_axis=False)), batch_set, backend, 1)
    with pytest.raises(BinfeedError, match="--decoder boxes"), running(runner, batch_set):
        pass


def test_nms_within_a_branch_runs_in_float16():
    """As in torchvision's exports."""
    model = parse_model("""
        <ir_version: 10, opset_import: ["": 18]>
        nms (float[1, 3, 8, 8] input) => (float[found] scores)
        <int64[3] shape = {1, 48, 4}, int64[1] one = {1}, int64 two = {2},
         int64[1] most = {9}, float[1] half = {0.5}, bool yes = {1}> {
            rows = Reshape(input, shape)
            scores = If(yes) <
                then_branch = some () => (float[found] kept) {
                    seconds = Gather<axis = 2>(rows, one)
                    all = Transpose<perm = [0, 2, 1]>(seconds)
                    chosen = NonMaxSuppression(rows, all, most, half, half)
                    places = Gather<axis = 1>(chosen, two)
                    flat = Squeeze(all)
                    kept = Gather(flat, places)
                },
                else_branch = none () => (float[found] other) { other = Neg(half) }
            >
        }""")
    onnx.save(model, "nms.onnx")
    batch_set = write_arrays(Path("set"), pictures(3, 0))
    runner = runner_of(find_model("nms.onnx"), batch_set, "onnxruntime", 1, any_length=True, precision="fp16")
    with running(runner, batch_set) as (_, answers):
        assert [each["scores"].shape for each in answers] == [(1, 3), (1, 0)]
    assert answers[0]["scores"][0].tolist() == sorted(boxes_in(pictures(3))[:, 1], reverse=True)
