"""Each test breaks the backend in one way, and the double must notice."""

from contextlib import contextmanager

import pytest

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.tensorrt.cuda_bindings import CudaBindings
from binfeed.runtime.backends.tensorrt.cuda_pycuda import PyCuda
from binfeed.runtime.backends.tensorrt.engine import Context, Engine
from binfeed.runtime.backends.tensorrt.pipeline import Pipeline, Slot
from tests.support.engines import assert_logits, batches, fake_engine, opened, outputs_of
from tests.support.fake_gpu.fixtures import installed_double

_ADAPTERS = {"cuda-bindings": CudaBindings, "pycuda": PyCuda}


def _job(adapter, sizes=(4, 4, 4, 4, 4, 4), **options):
    given = batches(*sizes)
    with installed_double(11, adapter) as gpu, opened(gpu, fake_engine(gpu), **options) as backend:
        assert_logits(list(outputs_of(backend, given)), given)


def _nothing(*_args):
    pass


@pytest.mark.parametrize("adapter", _ADAPTERS)
class TestThroughEachAdapter:
    def test_the_unbroken_backend_passes(self, adapter):
        _job(adapter)

    @pytest.mark.parametrize(
        ("skipped", "fault"), [(0, "compute does not wait for h2d"), (1, "d2h does not wait for compute")]
    )
    def test_a_stream_that_does_not_wait(self, adapter, monkeypatch, skipped, fault):
        wait, waits = _ADAPTERS[adapter].stream_wait, iter(range(99))
        monkeypatch.setattr(
            _ADAPTERS[adapter], "stream_wait", lambda *args: next(waits) == skipped or wait(*args)
        )
        with pytest.raises(AssertionError, match=fault):
            _job(adapter)

    def test_an_output_read_without_a_wait(self, adapter, monkeypatch):
        monkeypatch.setattr(_ADAPTERS[adapter], "host_wait", _nothing)
        with pytest.raises(AssertionError, match="nan location mismatch"):
            _job(adapter, [4])

    def test_a_slot_reused_in_flight(self, adapter, monkeypatch):
        make = Pipeline._make_slots

        def one_slot_twice(self, *args):
            make(self, *args)
            self.slots[1] = self.slots[0]

        monkeypatch.setattr(Pipeline, "_make_slots", one_slot_twice)
        with pytest.raises(AssertionError, match=r"h2d does not wait for compute|pinned memory reused"):
            _job(adapter, cuda_graph=False)

    def test_pinned_input_shared_by_the_slots(self, adapter, monkeypatch):
        make = Pipeline._make_slots

        def sharing(self, *args):
            make(self, *args)
            self.slots[1]._pinned["input"] = self.slots[0]._pinned["input"]

        monkeypatch.setattr(Pipeline, "_make_slots", sharing)
        with pytest.raises(AssertionError, match="pinned memory reused before its copy was done"):
            _job(adapter, cuda_graph=False)

    @pytest.mark.parametrize("resource", ["device_memory", "pinned_memory", "stream", "event"])
    def test_a_leak(self, adapter, monkeypatch, resource):
        acquire, never_left = getattr(_ADAPTERS[adapter], resource), []

        @contextmanager
        def leaking(*args):
            never_left.append(acquire(*args))
            yield never_left[-1].__enter__()

        monkeypatch.setattr(_ADAPTERS[adapter], resource, leaking)
        with pytest.raises(AssertionError, match=f"leaked: {resource.replace('_', ' ')}"):
            _job(adapter)

    def test_an_engine_that_is_kept(self, adapter, monkeypatch):
        kept = []
        monkeypatch.setattr(Engine, "close", lambda self: kept.append(self))
        with pytest.raises(AssertionError, match="leaked: engine"):
            _job(adapter)

    def test_memory_released_under_unfinished_work(self, adapter, monkeypatch):
        monkeypatch.setattr(_ADAPTERS[adapter], "drain", _nothing)
        with (
            pytest.raises(AssertionError, match="released while in use"),
            installed_double(11, adapter) as gpu,
            opened(gpu, fake_engine(gpu), cuda_graph=False) as backend,
        ):
            next(outputs_of(backend, batches(4, 4, 4)))


def test_a_graph_kept_across_shapes(monkeypatch):
    monkeypatch.setattr(Slot, "drop_graph", _nothing)
    with pytest.raises(AssertionError, match="after its context's shapes or addresses changed"):
        _job("cuda-bindings", [4, 4, 3])


def test_a_capture_before_the_first_launch(monkeypatch):
    monkeypatch.setattr(Slot, "launch", _nothing)
    with pytest.raises(AssertionError, match="captured before the context's first enqueue"):
        _job("cuda-bindings")


def test_a_context_without_working_memory(monkeypatch):
    monkeypatch.setattr(Context, "use_scratch", _nothing)
    with pytest.raises(BinfeedError, match="cannot launch a batch"):
        _job("cuda-bindings")
