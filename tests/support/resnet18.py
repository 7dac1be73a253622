"""ResNet-18 on the real photos, exported and benched once for all tests. Treat its files as read-only."""

from pathlib import Path
from typing import NamedTuple

import pytest

MODEL = "resnet18.a1_in1k"
BATCH_SIZE = 16  # 200 photos leave the last batch half full


class Benched(NamedTuple):
    """`run` is ONNX Runtime's. The export is cached, so another bench of MODEL does not repeat it."""

    batches: Path
    run: Path


@pytest.fixture(scope="session")
def resnet18(run, photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("resnet18")
    benched = Benched(folder / "set", folder / "onnxruntime")
    run(
        "preprocess-images", photos, "-o", benched.batches, "--recipe", "resnet18", "--batch-size", BATCH_SIZE
    )
    options = ["--backend", "onnxruntime", "--device", "cpu", "--time-budget", 0]
    run("bench", benched.batches, "--model", MODEL, *options, "-o", benched.run)
    return benched
