"""Chooses quantize's method, and the layers to keep in float, on calibration samples that it holds out."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from binfeed.batches.reader import BatchSet
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note, progress
from binfeed.core.text import counted, some_names
from binfeed.runtime.collapse import Damage, squared_errors, worst_damage
from binfeed.runtime.layers import spread_samples
from binfeed.runtime.models.int8.quantiser import Quantiser
from binfeed.runtime.models.onnx import read_onnx_file
from binfeed.verdict.tasks.task import Closeness

Kept = tuple[str, ...]

_MOST_TO_PRUNE = 8  # each costs a pass over the held-out samples
_MOST_TO_RANK_ON, _MOST_MULTIPLICATIONS = 16, 3 * 10**12  # about a minute on two cores
_CLOSE_OF_NORM, _CLOSE_OF_SPREAD = 0.1, 0.3
_LEAST_GAIN = 0.05  # of the loss, for which layers stay in float although the file is still not close


class Assessment(NamedTuple):
    """How near a file is to the float model by the task's measure, and whether it should pass any gates."""

    closeness: Closeness
    passes: bool


@dataclass(frozen=True)
class Trial:
    """A method, and the nodes kept in float. It is `good` if it should pass and has not collapsed."""

    method: str
    kept: Kept
    damage: Damage
    closeness: Closeness
    good: bool

    @property
    def badness(self) -> tuple[bool, bool, float]:
        return not self.good, self.damage.collapsed, self.closeness.loss


class Search:
    """Writes and tries INT8 files at the hidden `path`. Without `assess`, the outputs' distance decides."""

    def __init__(
        self,
        quantiser: Quantiser,
        held_out: BatchSet,
        path: Path,
        assess: Callable[[Path], Assessment] | None,
    ) -> None:
        self._quantiser, self._held_out, self._path, self._assess = quantiser, held_out, path, assess
        self._file = quantiser.file
        self._trials: dict[tuple[str, Kept], Trial] = {}

    def best(self, methods: list[str], *, mends: bool, at_any_size: bool) -> Trial:
        """Take the method that comes closest. If none is good, mend it and any that is nearly as close."""
        first, *others = sorted(self._first_trials(methods), key=lambda trial: trial.badness)
        if first.good or not mends:
            return first
        rivals = [each for each in others if abs(each.closeness.loss) <= 2 * abs(first.closeness.loss)]
        mended = [self._mended(each, at_any_size=at_any_size) for each in (first, *rivals)]
        return min(mended, key=lambda trial: (len(trial.kept) if trial.good else math.inf, trial.badness))

    def _first_trials(self, methods: list[str]) -> list[Trial]:
        """Try each with no further layer in float, but for any that keep its file from running."""
        trials, faults = [], []
        for method in methods:
            try:
                trials.append(self._first_trial(method))
            except BinfeedError as error:
                faults.append(error)
                if len(methods) > 1:
                    note(f"The method {method} is passed over. {error}")
        if not trials:
            raise faults[0]
        return trials

    def _mended(self, first: Trial, *, at_any_size: bool) -> Trial:
        """Keep the fewest layers in float that make a good trial, or else those that come closest.

        Unless it is `at_any_size`, only a collapse is worth a file that is much larger.
        """
        ranked = self._most_damaging_first(first)

        def tried(more: Kept) -> Trial:
            return self._trial(first.method, (*first.kept, *more))

        choice = ranked if at_any_size else self._quantiser.affordable(first.method, ranked)
        kept = fewest_passing(choice, lambda more: tried(more).good)
        if kept is None and tried(choice).damage.collapsed and not at_any_size:
            kept = fewest_passing(ranked, lambda more: not tried(more).damage.collapsed)
        if kept is not None:
            return tried(kept)
        own = [trial for trial in self._trials.values() if trial.method == first.method]
        best = min(own, key=lambda trial: trial.badness)
        gain = first.closeness.loss - best.closeness.loss
        is_worth_it = first.damage.collapsed or gain > _LEAST_GAIN * abs(first.closeness.loss)
        return best if is_worth_it else first

    def _first_trial(self, method: str) -> Trial:
        self._quantiser.calibrate(method)
        try:
            return self._trial(method, ())
        except BinfeedError:
            faulty = self._quantiser.layers_that_fail(method)
            if not 0 < len(faulty) < len(self._quantiser.layers):
                raise
        note(f"With {method}, {some_names(faulty)} cannot run in INT8, and stay in float.")
        return self._trial(method, faulty)

    def _trial(self, method: str, kept: Kept) -> Trial:
        if (method, kept) not in self._trials:
            self._quantiser.write(self._path, method, kept)
            samples = spread_samples(self._held_out, self._file)
            damage = worst_damage(self._file, read_onnx_file(self._path), samples)
            loss = max(damage.of_norm / _CLOSE_OF_NORM, damage.of_spread / _CLOSE_OF_SPREAD)
            closeness, passes = Closeness(loss, 1, str(damage)), loss <= 1
            if self._assess and loss < math.inf:
                closeness, passes = self._assess(self._path)
            floats = f", with {counted(len(kept), 'node')} in float" if kept else ""
            note(f"By {method}{floats}, {closeness.text}.")
            self._trials[method, kept] = Trial(
                method, kept, damage, closeness, passes and not damage.collapsed
            )
        return self._trials[method, kept]

    def _most_damaging_first(self, trial: Trial) -> Kept:
        """Rank layers by how far each alone moves the outputs, without the last, which is to stay in INT8."""
        quantiser = self._quantiser
        layers = quantiser.write(self._path, trial.method, trial.kept)
        count = _MOST_MULTIPLICATIONS // (len(layers) * sum(quantiser.multiplications.values()))
        samples = spread_samples(self._held_out, self._file, min(max(count, 2), _MOST_TO_RANK_ON))
        models = (quantiser.with_only(trial.method, [layer]) for layer in layers)
        errors = {}
        with progress("Ranking", len(layers), "layers") as advance:
            for layer, error in zip(layers, squared_errors(self._file, models, samples), strict=True):
                errors[layer] = error
                advance(1)
        return tuple(sorted(layers, key=errors.__getitem__, reverse=True)[:-1])


def fewest_passing(ranked: Kept, passes: Callable[[Kept], bool]) -> Kept | None:
    """Find the shortest start of `ranked` that passes, by doubling and halving, less any it can spare."""
    failing, count = 0, 1
    while not passes(ranked[:count]):
        if count >= len(ranked):
            return None
        failing, count = count, min(2 * count, len(ranked))
    count = bisect_left(range(count), True, failing + 1, key=lambda each: passes(ranked[:each]))
    kept = ranked[:count]
    for node in reversed(kept[:-1]) if count <= _MOST_TO_PRUNE else ():
        if passes(fewer := tuple(each for each in kept if each != node)):
            kept = fewer
    return kept
