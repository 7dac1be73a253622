"""Which outputs a session returns, on each backend."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.choose import open_session
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.live import live_model
from binfeed.runtime.models.module_model import named_outputs
from tests.support.engines import SAMPLE, batches, fake_engine, opened
from tests.support.models import write_graph
from tests.support.torch_modules import Returning, model_of

TENSORS = {
    "found": ("float32", ["dimensions", "count"]),
    "pair": ("float32", [2]),
    "total": ("float32", []),
    "mask": ("bool", ["batch", 192]),
    "rows": ("float32", ["batch", 192]),
}


def write_outputs(*names, **more):
    """In a batch of two, `found` and `pair` have two rows by chance."""
    nodes = [
        helper.make_node("Flatten", ["input"], ["rows"]),
        helper.make_node("Greater", ["rows", "one"], ["mask"]),
        helper.make_node("NonZero", ["mask"], ["places"]),
        helper.make_node("Cast", ["places"], ["found"], to=TensorProto.FLOAT),
        helper.make_node("Neg", ["two"], ["pair"]),
        helper.make_node("ReduceSum", ["rows"], ["total"], keepdims=0),
        *([helper.make_node("Cast", ["rows"], ["text"], to=TensorProto.STRING)] if more else []),
    ]
    return write_graph(
        "m.onnx",
        nodes,
        inputs={"input": ("float32", ["batch", *SAMPLE])},
        outputs={name: TENSORS[name] for name in names} | more,
        weights={"one": np.float32([1]), "two": np.float32([1, 2])},
    )


def on_cpu(model, backend, **options):
    return open_session(model, backend=backend, device="cpu", options=BackendOptions(**options))


def assert_rows_and_mask(session):
    for batch in batches(2, 3, 1):
        outputs, rows = session.run({"input": batch}), batch.reshape(len(batch), -1)
        assert list(outputs) == ["rows", "mask"]
        np.testing.assert_equal(outputs, {"rows": rows, "mask": rows > 1})


def test_onnx_runtime_leaves_out_what_cannot_be_had_and_keeps_a_caveat(capsys):
    model = find_model(
        write_outputs("found", "mask", "total", "rows", "pair", text=("object", ["batch", 192]))
    )
    with on_cpu(model, "onnxruntime") as session:
        assert_rows_and_mask(session)
    assert session.left_out_outputs == ["found", "total", "pair", "text"]
    [said] = map(str, session.caveats)
    assert f"Using rows as the main one.\nNote: {said}\n" in capsys.readouterr().err
    assert "Outputs left out: found has a shape that depends on the data; text holds" in said
    assert "total is float32[] for a batch of 2, not a row for each sample; pair is float32[2]" in said


def test_tensorrt_leaves_out_the_same(one_fake_gpu, capsys):
    engine = fake_engine(
        one_fake_gpu, write_outputs("mask", "total", "rows", "pair"), data_dependent=["total"]
    )
    with opened(one_fake_gpu, engine) as session:
        assert_rows_and_mask(session)
    assert capsys.readouterr().err.count("left out: total ") == len(session.caveats) == 1
    assert session.left_out_outputs == ["total", "pair"]


@pytest.mark.parametrize("names", [["found"], ["mask", "found"]])
def test_onnx_runtime_gives_an_output_that_varies_if_it_is_the_one_asked_for(names):
    with on_cpu(find_model(write_outputs(*names)), "onnxruntime", last_output=True) as session:
        assert list(session.run({"input": batches(2)[0]})) == ["found"]


def test_a_module_s_outputs_are_named_by_one_rule():
    one = torch.zeros(1)
    assert list(named_outputs(one)) == ["logits"]
    assert list(named_outputs((one, None, [one, one]))) == ["output0", "output2.0", "output2.1"]
    assert list(named_outputs({"out": one, "aux": {"a": (one,)}, "loss": 1.0})) == ["out", "aux.a.0"]


def test_torch_returns_a_dict_s_tensors_or_the_one_named():
    def forward(batch):
        rows = batch.flatten(1)
        return {"total": rows.sum(), "mask": rows > 1, "rows": rows, "odd": rows.to(torch.complex64)}

    model, [batch] = model_of(Returning(forward)), batches(2)
    with on_cpu(model, "torch") as session:
        assert_rows_and_mask(session)
        assert not np.shares_memory(session.main_output(batch), batch)
    assert session.left_out_outputs == ["total", "odd"]
    assert "left out: odd holds neither floats nor integers; total is" in session.caveats[0].text
    with on_cpu(model, "torch", output_name="mask") as session:
        assert list(session.run({"input": batch})) == ["mask"]
        assert not session.caveats


@pytest.mark.parametrize("kind", ["onnxruntime", "emulated", "openvino", "torch", "function"])
def test_a_session_names_what_it_leaves_out_unless_the_user_chose(kind):
    def both(batch):
        return {"total": batch.sum(), "rows": batch.reshape(len(batch), -1)}

    models = {"torch": model_of(Returning(both)), "function": live_model(both).for_input("float32", SAMPLE)}
    model = models.get(kind) or find_model(write_outputs("total", "rows"))
    backend, options = ("onnxruntime", {"precision": "fp16"}) if kind == "emulated" else (kind, {})

    def left_out(output_name):
        with on_cpu(model, backend, output_name=output_name, **options) as session:
            assert list(session.run({"input": batches(2)[0]})) == ["rows"]
            return session.left_out_outputs, len(session.caveats)

    assert (left_out(None), left_out("rows")) == ((["total"], 1), ([], 0))
    with pytest.raises(BinfeedError, match=r"no output 'x'. Name one of its own: total, rows"):
        left_out("x")


def test_an_output_that_had_rows_only_by_chance_is_refused_with_a_way_out():
    with on_cpu(model_of(Returning(lambda batch: (batch, torch.ones(2)))), "torch") as session:
        assert list(session.run({"input": batches(2)[0]})) == ["output0", "output1"]
        with pytest.raises(BinfeedError, match=r"output1 of .* Leave it out with --output-name output0"):
            session.main_output(*batches(3))
