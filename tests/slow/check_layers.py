"""compare-layers at full size: 20 planted faults in each of two networks, and its time against a plain pass.

Needs BINFEED_TEST_DATA and the Hugging Face Hub. Run: pytest -s tests/slow/check_layers.py
"""

from pathlib import Path
from time import process_time

import numpy as np
import pytest

from binfeed.batches.reader import open_batches
from binfeed.runtime.layers import rank_layers, spread_samples
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.onnx import cpu_session, read_onnx_file
from tests.support.planted_faults import FAULTS, plant, weighted_layers, write_quantised, write_transformer
from tests.support.resnet18 import MODEL

TRIALS = 20
SAMPLES_A_TRIAL = 2


def photos_for(run, photos, file, count, *recipe):
    run("preprocess-images", photos, "-o", "set", "--limit", count, *recipe)
    return list(spread_samples(open_batches("set"), file, count))


@pytest.mark.parametrize("network", ["resnet18", "transformer"])
def test_the_planted_layer_comes_first_in_19_of_20(run, photos, network):
    if network == "resnet18":
        file, recipe = find_model(MODEL).onnx_file(), ["--recipe", "resnet18"]
    else:
        file, recipe = (
            read_onnx_file(write_transformer("m.onnx", blocks=6, width=64, side=32)),
            ["--size", 32],
        )
    batches = photos_for(run, photos, file, 16, *recipe)
    quantised, random = write_quantised(file.path, "q.onnx", batches), np.random.default_rng(0)
    batch, missed = np.concatenate(batches[:SAMPLES_A_TRIAL]), []
    for trial, layer in enumerate(random.choice(weighted_layers(file.path), TRIALS)):
        fault = FAULTS[trial % len(FAULTS)]
        first, second = rank_layers(
            *plant(fault, layer, file.path, quantised, batch, random), [batch]
        ).layers[:2]
        print(
            f"{fault} in {layer}: {first.node} adds {first.error:.3f}, and {second.node} {second.error:.3f}"
        )
        missed += [] if first.node == layer else [(fault, layer, first.node)]
    print(f"{network}: first in {TRIALS - len(missed)} of {TRIALS}")
    assert len(missed) <= 1, missed


def test_32_samples_take_under_15_plain_passes(run, photos):
    file = find_model(MODEL).onnx_file()
    batches = photos_for(run, photos, file, 32, "--recipe", "resnet18")
    write_quantised(file.path, Path("q.onnx"), batches[:4])
    session = cpu_session(file.path)
    session.run(None, {"input": batches[0]})
    began = process_time()
    for batch in batches:
        session.run(None, {"input": batch})
    plain_s = process_time() - began
    for port in (["q.onnx"], ["--precision", "fp16"]):
        began = process_time()
        run("compare-layers", file.path, *port, "--batches", "set")
        passes = (process_time() - began) / plain_s
        print(f"{' '.join(port)}: {passes:.1f} times the {plain_s:.2f} s of processor time of a plain pass")
        assert passes < 15
