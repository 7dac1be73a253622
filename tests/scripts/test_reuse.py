"""A reference's outputs are reused where all that decides them is the same."""

from pathlib import Path

import numpy as np
import pytest

import binfeed
from binfeed.runtime import remembered
from binfeed.runtime.backends.onnxruntime import OnnxRuntimeSession
from binfeed.runtime.models.kinds import find_model
from binfeed.verdict.run_folder import read_run
from tests.support.guessers import write_guesser, write_samples


@pytest.fixture(autouse=True)
def _models(monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", "cache")
    write_samples("set", 1000)
    write_guesser("model.onnx")
    write_guesser("port.onnx", 0.01)


def reference_run(reference="model.onnx"):
    stored = read_run(
        binfeed.validate("set", "port.onnx", reference=reference, time_budget=0).reference.folder
    )
    return (
        [line for line in stored.run.notes if "earlier run" in line],
        stored.run,
        np.array(stored.outputs[250]),
    )


def test_a_second_port_reuses_the_outputs_and_not_the_speed():
    (none, first, before), ([note], second, after) = reference_run(), reference_run()
    assert not none
    assert "outputs for 750 samples" in note
    np.testing.assert_array_equal(before, after)
    assert second.results[0].throughput not in (None, first.results[0].throughput)
    assert second.results[0].accuracy_pass_s is None


@pytest.mark.parametrize("change", ["weights", "tensors", "library", "arithmetic", "damage"])
def test_any_change_runs_it_again(change, monkeypatch):
    _, _, expected = reference_run()
    if change == "weights":
        write_guesser("model.onnx", 0.01, seed=1)
    elif change == "tensors":
        Path("set").rename("other")
        write_samples("set", 1000, seed=1)
    elif change == "library":
        monkeypatch.setattr("onnxruntime.__version__", "0.1")
    elif change == "arithmetic":  # which no version tells
        run = OnnxRuntimeSession.run
        monkeypatch.setattr(OnnxRuntimeSession, "run", lambda *given: {"scores": 2 * run(*given)["scores"]})
    else:
        for file in Path("cache/outputs").rglob("*.npz"):
            content = bytearray(file.read_bytes())
            content[5000] ^= 1
            file.write_bytes(content)
    notes, _, outputs = reference_run()
    assert not notes
    assert np.array_equal(outputs, expected) == (change in ("library", "damage"))


def test_the_users_own_code_is_never_taken_to_be_the_same():
    Path("net.py").write_text("import torch\ndef net():\n    return torch.nn.Identity()\n")
    assert find_model("net.py:net").identity is None
    assert [reference_run("net.py:net")[0] for _ in range(2)] == [[], []]


def test_the_cache_keeps_to_its_bound(monkeypatch):
    monkeypatch.setattr(remembered, "_KEPT_BYTES", 30_000)
    for seed in range(4):
        write_guesser("model.onnx", 0.01, seed)
        reference_run()
        assert 0 < sum(each.stat().st_size for each in Path("cache/outputs").rglob("*.npz")) <= 60_000


def test_a_slow_reference_is_timed_for_a_second_unless_a_gate_needs_its_speed(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("binfeed.runtime.backends.timing.perf_counter", lambda: clock[0])

    def slow(batch):
        clock[0] += 0.6
        return batch

    write_samples("few", 40)
    for gates, calls in (({}, 2), ({"max_slowdown": 2}, 5)):
        result = binfeed.validate("few", slow, reference=slow, time_budget=0, batch_size=6, **gates)
        [row] = read_run(result.reference.folder).run.results
        assert (row.latency_ms.calls, row.throughput) == (calls, pytest.approx(10))


def test_no_flipped_bit_is_recalled():
    path, scores = Path("kept.npz"), np.arange(6, dtype=np.float32).reshape(2, 3)
    np.savez(path, np.array(["scores"]), scores)
    whole = path.read_bytes()
    for place in range(len(whole)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :])
        if recalled := remembered._recalled(path):
            np.testing.assert_array_equal(recalled["scores"], scores)
    path.write_bytes(whole)
    assert remembered._recalled(path)


def test_a_cache_that_cannot_be_made_only_costs_time(monkeypatch):
    monkeypatch.setenv("BINFEED_CACHE", "model.onnx/cache")
    write_guesser("other.onnx", 0.01)
    assert binfeed.validate("set", "other.onnx", reference="model.onnx", time_budget=0)
