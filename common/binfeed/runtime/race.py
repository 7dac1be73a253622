"""Times a port against its float model on each backend that this machine's CPU has."""

from contextlib import ExitStack, suppress
from statistics import median

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import silence
from binfeed.runtime.backends.choose import backends_at_hand, open_session
from binfeed.runtime.backends.session import BackendOptions
from binfeed.runtime.models.model import Model
from binfeed.runtime.views import Feed

_ROUNDS, _BUDGET_S = 3, 0.2


def speed_ups(reference: Model, port: Model, samples: BatchSet) -> dict[str, float]:
    """Give the port's speed over the reference's at the smallest batch, by each backend that runs both."""
    found = {}
    for backend, _ in backends_at_hand(port, "cpu"):
        with suppress(BinfeedError), silence(), ExitStack() as stack:
            options = BackendOptions(any_length=True)
            sessions = [
                stack.enter_context(open_session(each, backend=backend.name, device="cpu", options=options))
                for each in (reference, port)
            ]
            spec = sessions[0].input
            batches = [{spec.name: Feed(samples, spec.shape).first_rows(spec.shape[0] or 1)}]
            rounds = [
                [each.measure_speed(batches, _BUDGET_S).throughput for each in sessions]
                for _ in range(_ROUNDS)
            ]
            found[backend.title] = median(after / before for before, after in rounds)
    return found
