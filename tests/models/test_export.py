import itertools
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from binfeed.core.errors import BinfeedError
from binfeed.runtime.models import export
from binfeed.runtime.models.export import check_export, export_module, trace
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.onnx import import_onnxruntime
from tests.support.models import classifier_logits, write_classifier

SHAPE = (3, 8, 8)


class Classifier(nn.Module):
    """The twin of `write_classifier`'s model, with a fault of the test's choice."""

    def __init__(self, fault=lambda logits: logits):
        super().__init__()
        self.fault = fault

    def forward(self, batch):
        return self.fault(torch.from_numpy(classifier_logits(batch.numpy())))


def test_fold_is_replaced_exactly():
    folds = [nn.Fold((28, 28), 3, padding=1, stride=2)]  # VOLO's
    for size, kernel, stride, (padding, dilation) in itertools.product(
        [(7, 8), (9, 6)], [2, (3, 2)], [1, (2, 3)], [(0, 1), ((1, 0), (2, 1))]
    ):
        folds.append(nn.Fold(size, kernel, dilation, padding, stride))
    shapes = [
        nn.Unfold(f.kernel_size, f.dilation, f.padding, f.stride)(torch.zeros(1, 2, *f.output_size)).shape[1:]
        for f in folds
    ]
    sizes = [shape.numel() for shape in shapes]

    class Folds(nn.Module):
        def forward(self, rows):
            parts = zip(folds, rows.split(sizes, dim=1), shapes, strict=True)
            return torch.cat(
                [fold(part.reshape(-1, *shape)).flatten(1) for fold, part, shape in parts], dim=1
            )

    exported = trace("folds", Folds().eval(), (sum(sizes),), {})
    operators = [node.op_type for node in onnx.load_from_string(exported).graph.node]
    assert (operators.count("Col2Im"), operators.count("ConvTranspose")) == (0, len(folds))
    # Whole numbers add up exactly in any order.
    rows = np.random.default_rng(0).integers(-9999, 9999, (3, sum(sizes))).astype(np.float32)
    actual = import_onnxruntime().InferenceSession(exported).run(None, {"input": rows})[0]
    np.testing.assert_array_equal(actual, Folds()(torch.from_numpy(rows)).numpy())


def test_the_check_passes_a_true_export():
    check = check_export("twin", Classifier(), write_classifier(Path("m.onnx")), SHAPE)
    assert [str(output) for output in check.outputs] == ["float32[N,10]"]
    assert check.difference < 1e-5


@pytest.mark.parametrize(
    ("fault", "batch", "message"),
    [
        (lambda logits: logits * 1.002, None, "differs from PyTorch at batch size 1"),
        (lambda logits: logits.flip(0), None, "differs from PyTorch at batch size 3"),
        (lambda logits: logits[:, :5], None, "differs from PyTorch"),
        (lambda logits: logits * torch.nan, None, "NaN or infinity"),
        (lambda logits: logits, 2, r"fixed to float32\[2,3,8,8\]"),
    ],
)
def test_the_check_fails_a_false_one(fault, batch, message):
    with pytest.raises(BinfeedError, match=message):
        check_export("twin", Classifier(fault), write_classifier(Path("m.onnx"), batch=batch), SHAPE)


def test_a_failed_check_leaves_the_old_file_and_nothing_else(monkeypatch, tmp_path):
    model = find_model("test_resnet", ModelOptions(untrained=True))
    wrong = write_classifier(
        Path("m.onnx"), sample_shape=model.recipe.sample_shape, classes=1000
    ).read_bytes()
    monkeypatch.setattr(export, "trace", lambda *_: wrong)
    Path("m.onnx").write_text("older")
    with pytest.raises(BinfeedError, match="was not kept"):
        export_module(model, Path("m.onnx"))
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"m.onnx": "older"}


def test_a_model_that_torch_cannot_export_fails_in_one_line(capfd):
    class Branching(nn.Module):
        def forward(self, batch):
            return batch if batch.sum() > 0 else -batch

    with pytest.raises(BinfeedError, match="PyTorch cannot export branching") as failure:
        trace("branching", Branching().eval(), SHAPE, {})
    assert "\n" not in str(failure.value)
    assert capfd.readouterr() == ("", "")


def test_weights_too_large_for_one_file_are_refused():
    with pytest.raises(BinfeedError, match=r"2\.5 GB of weights"):
        trace("huge", nn.Linear(25_000, 25_000, device="meta"), (25_000,), {})
