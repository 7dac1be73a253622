"""Work that goes a batch at a time, so that two runs can take turns over one stream of samples."""

from collections.abc import Generator
from contextlib import ExitStack, closing
from time import perf_counter
from typing import TypeVar

Outcome = TypeVar("Outcome")
Steps = Generator[int, None, Outcome]
"""Yields how many samples each step has done, and returns the work's outcome."""
WAIT_FOR_OTHERS = 0
"""A work of `in_step` yields this once, when it has measured all and has yet to close what it opened."""


def in_step(*works: Steps[Outcome]) -> list[Outcome]:
    """Finish the works on this thread, always taking a step of the first one that is furthest behind.

    They end as nested blocks would, the last first, since each may put global settings back.
    """
    done = dict.fromkeys(works, 0)
    with ExitStack() as stack:
        for work in works:
            stack.enter_context(closing(work))
        while done:
            behind = min(done, key=done.__getitem__)
            if (samples := next(behind)) == WAIT_FOR_OTHERS:
                del done[behind]
            else:
                done[behind] += samples
        return [finished(work) for work in reversed(works)][::-1]


def finished(work: Steps[Outcome]) -> Outcome:
    with closing(work):
        while True:
            try:
                next(work)
            except StopIteration as end:
                outcome: Outcome = end.value
                return outcome


def timed(work: Steps[Outcome]) -> Steps[tuple[Outcome, float]]:
    """Also return the seconds that the work's own steps took."""
    seconds = 0.0
    with closing(work):
        while True:
            began = perf_counter()
            try:
                samples = next(work)
            except StopIteration as end:
                return end.value, seconds + perf_counter() - began
            seconds += perf_counter() - began
            yield samples
