"""How the backend uses the device, which only the double can see."""

from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.tensorrt.profiles import Profile, Profiles
from tests.support.engines import assert_logits, batches, fake_engine, named, opened, outputs_of, profile
from tests.support.fake_gpu.device import ILLEGAL_ADDRESS, OUT_OF_MEMORY


def test_buffers_are_allocated_once(fake_gpu):
    with opened(fake_gpu, fake_engine(fake_gpu), batch_sizes=[1, 4]) as backend:
        fake_gpu.device.calls.clear()
        list(outputs_of(backend, batches(1, 1, 1, 4, 4, 4, 3)))
        made = {call for call in fake_gpu.device.calls if call.startswith("create")}
    assert made <= {"create graph", "create graph instance"}


def test_two_batches_are_in_flight_while_the_caller_has_an_output(fake_gpu):
    with opened(fake_gpu, fake_engine(fake_gpu)) as backend:
        uploaded = [fake_gpu.device.calls.count("h2d") for _ in outputs_of(backend, batches(4, 4, 4, 4, 4))]
    assert uploaded == [3, 4, 5, 5, 5]


@pytest.mark.parametrize(("h2d", "compute", "d2h"), [(1, 3, 0.5), (4, 3, 0.5)])
def test_the_slowest_stage_alone_sets_the_pace(fake_gpu, h2d, compute, d2h):
    fake_gpu.device.duration_ms = {"h2d": h2d, "compute": compute, "d2h": d2h}
    with opened(fake_gpu, fake_engine(fake_gpu), cuda_graph=False) as backend:
        with closing(backend.trace(named(backend, batches(4)))) as tracing:
            traces = list(islice(tracing, 8))
        assert {trace[1:4] for trace in traces} == {(h2d, compute, d2h)}
        assert [trace.interval for trace in traces] == [h2d + compute + d2h] + [max(h2d, compute)] * 7


def test_a_graph_is_captured_once_for_each_slot_and_planned_size(one_fake_gpu):
    calls = one_fake_gpu.device.calls
    with opened(one_fake_gpu, fake_engine(one_fake_gpu), batch_sizes=[2, 4]) as backend:
        list(outputs_of(backend, batches(*[4] * 6, *[2] * 6, 1)))
    assert (calls.count("begin capture"), calls.count("launch graph")) == (4, 8)


@pytest.mark.parametrize("failing", [None, "begin capture", "create graph instance"])
def test_a_failed_capture_warns_once_and_goes_on(one_fake_gpu, capsys, failing):
    one_fake_gpu.device.fail(failing or "nothing", OUT_OF_MEMORY)
    given = batches(4, 4, 4, 4, 4)
    with opened(one_fake_gpu, fake_engine(one_fake_gpu, capturable=bool(failing))) as backend:
        assert_logits(outputs_of(backend, given), given)
        assert not backend.used_cuda_graph()
    assert capsys.readouterr().err.count("cannot be captured as a CUDA graph") == 1


def test_the_profile_tuned_for_a_size_runs_it():
    profiles = Profiles(Path(), [Profile(n, (1,), (most,), (most,)) for n, most in enumerate((64, 1, 8))])
    assert [profiles.nearest((rows,)).index for rows in (1, 8, 64, 5, 9)] == [1, 2, 0, 2, 0]


def test_each_profile_has_its_own_contexts_and_none_is_switched_later(one_fake_gpu):
    engine = fake_engine(one_fake_gpu, profiles=[profile(1, most) for most in (1, 8, 64)])
    given, calls = batches(1, 1, 1, 8, 8, 8, 64, 64, 64, 1), one_fake_gpu.device.calls
    with opened(one_fake_gpu, engine, batch_sizes=[1, 8, 64]) as backend:
        assert calls.count("create execution context") == calls.count("set profile") == 6
        assert_logits(outputs_of(backend, given), given)
        assert calls.count("set profile") == 6


def test_a_profile_that_cannot_be_selected_gives_tensorrt_s_reason(one_fake_gpu):
    one_fake_gpu.device.fail("set profile", OUT_OF_MEMORY)
    with pytest.raises(BinfeedError, match="cannot select profile 0: IExecutionContext::setOptimization"):
        _whole_job(one_fake_gpu, fake_engine(one_fake_gpu), [])


def test_the_named_device_is_used(fake_gpu):
    with opened(fake_gpu, fake_engine(fake_gpu), "cuda:1") as backend:
        assert (fake_gpu.device.current, backend.info.device_name) == (1, "Second Fake GPU")


def _whole_job(gpu, engine, given):
    with opened(gpu, engine) as backend:
        return list(outputs_of(backend, given))


@pytest.mark.parametrize("fault", [OUT_OF_MEMORY, ILLEGAL_ADDRESS, KeyboardInterrupt])
def test_a_fault_at_any_call_is_reported_and_leaves_nothing(fake_gpu, fault):
    device, engine, given = fake_gpu.device, fake_engine(fake_gpu), batches(4, 4, 4)
    _whole_job(fake_gpu, engine, given)
    calls, expected = list(device.calls), BinfeedError if isinstance(fault, int) else fault
    step = 1 if fake_gpu.major == 11 else 7  # the run path is the same in both
    for number, call in list(enumerate(calls))[::step]:
        # pycuda and TensorRT release these in destructors, which can report nothing.
        if call.startswith("release") and "memory" not in call and "graph" not in call:
            continue
        device.fail(None, fault, after=number)
        try:
            outputs = _whole_job(fake_gpu, engine, given)
        except expected:
            pass
        else:  # only a capture may fail without ending the job
            assert fault == OUT_OF_MEMORY, (number, call)
            assert "begin capture" in calls[number - 4 : number + 1], (number, call)
            assert_logits(outputs, given)
        assert not device.problems(), (number, call)
        device.recover()
