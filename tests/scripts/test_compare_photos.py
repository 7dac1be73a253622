"""compare, with ResNet-18 on the real photos."""

import csv
import json
from pathlib import Path

from tests.support.resnet18 import MODEL

QUICK = ("--model", MODEL, "--device", "cpu", "--time-budget", 0)


def test_torch_and_onnx_runtime_agree_but_200_photos_are_too_few(run, resnet18):
    run("bench", resnet18.batches, *QUICK, "--backend", "torch", "--batch-size", 7, "-o", "torch")
    passed = run("compare", "torch", resnet18.run, "--max-drop", 2, "-o", "report")
    assert "PASS: " in passed.stdout
    assert "-1.88 to +1.88" in passed.stdout
    (row,) = json.loads(Path("report/comparison.json").read_text())["rows"]
    assert row["changed"] == 0
    assert row["outputs"]["largest"] < 1e-3
    unsettled = run("compare", "torch", resnet18.run, ok=False)
    assert unsettled.exit_code == 3
    assert "About 381 samples" in unsettled.stdout


def test_swapped_channels_fail(run, photos, resnet18):
    recipe = ("--recipe", "resnet18", "--channel-order", "bgr")
    run("preprocess-images", photos, "-o", "bgr", *recipe, "--batch-size", 7, "--tail", "short")
    run("bench", "bgr", *QUICK, "--backend", "onnxruntime", "--allow-mismatch", "-o", "swapped")
    result = run("compare", resnet18.run, "swapped", "-o", "report", ok=False)
    assert result.exit_code == 1
    assert "FAIL: " in result.stdout
    assert "rgb -> bgr" in result.stdout
    (row,) = json.loads(Path("report/comparison.json").read_text())["rows"]
    before, after = (
        json.loads(Path(r, "report.json").read_text())["results"][0] for r in (resnet18.run, "swapped")
    )
    assert (row["top1"]["reference"], row["top1"]["run"]) == (before["top1"], after["top1"])
    changes = list(csv.DictReader(Path("report/changed.csv").read_text("utf-8-sig").splitlines()))
    assert len(changes) == row["changed"]
    assert sum(change["outcome"] == "lost" for change in changes) == row["top1"]["lost"]
    assert Path("report/changed.png").is_file()
