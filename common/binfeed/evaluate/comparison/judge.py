"""Each batch size of a run against the reference: predictions, top-1 and outputs."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from binfeed.evaluate.comparison.align import Pairing
from binfeed.evaluate.comparison.outputs import output_difference
from binfeed.evaluate.comparison.result import Change, Row, Top1
from binfeed.evaluate.metrics.classification import predictions
from binfeed.evaluate.metrics.statistics import Pairs, samples_to_settle, tango_interval, verdict

_Classes = NDArray[np.int64]


class Judge:
    """Samples are in the reference's order, and classes are numbered as its labels."""

    def __init__(self, pairing: Pairing) -> None:
        self._pairing = pairing
        reference = pairing.reference
        self.no_verdict_reason = (
            "the models are untrained"
            if reference.run.model.untrained
            else "the samples have no labels"
            if reference.labels is None
            else None
        )
        self._labels = None if self.no_verdict_reason else reference.labels

    def rows(self, margin: float) -> list[Row]:
        return [self._row(size, margin) for size in self._pairing.run.outputs]

    def changes(self, batch_size: int) -> Iterator[Change]:
        before, after = self._classes[batch_size]
        for row in np.flatnonzero(before != after).tolist():
            label = None if self._labels is None else int(self._labels[row])
            yield Change(self._pairing.reference.sources[row], label, int(before[row]), int(after[row]))

    def _reference_size(self, batch_size: int) -> int:
        sizes = self._pairing.reference.outputs
        return batch_size if batch_size in sizes else next(iter(sizes))

    @cached_property
    def _classes(self) -> dict[int, tuple[_Classes, _Classes]]:
        """For each batch size of the run, what the reference predicted and what the run did."""
        pairing = self._pairing
        offset = pairing.reference.run.label_offset
        if self.no_verdict_reason:
            offset = max(offset, -pairing.column_shift + pairing.label_shift)
        used = set(map(self._reference_size, pairing.run.outputs))
        before = {size: predictions(pairing.reference.outputs[size]) - offset for size in used}
        return {
            size: (
                before[self._reference_size(size)],
                predictions(scores)[pairing.order] - offset - pairing.column_shift,
            )
            for size, scores in pairing.run.outputs.items()
        }

    def _row(self, size: int, margin: float) -> Row:
        pairing, reference_size = self._pairing, self._reference_size(size)
        before, after = self._classes[size]
        scores = pairing.reference.outputs[reference_size], pairing.run.outputs[size]
        return Row(
            batch_size=size,
            reference_batch_size=reference_size,
            changed=int((before != after).sum()),
            top1=None
            if self._labels is None
            else _top1(before == self._labels, after == self._labels, margin),
            outputs=output_difference(*scores, pairing.order, pairing.column_shift)
            if pairing.same_classes
            else None,
        )


def _top1(was_right: NDArray[np.bool_], is_right: NDArray[np.bool_], margin: float) -> Top1:
    pairs = Pairs(len(was_right), int((was_right & ~is_right).sum()), int((is_right & ~was_right).sum()))
    outcome = verdict(pairs, margin)
    return Top1(
        reference=float(was_right.mean()),
        run=float(is_right.mean()),
        lost=pairs.lost,
        gained=pairs.gained,
        difference=pairs.difference,
        interval=tango_interval(pairs),
        verdict=outcome,
        samples_to_settle=samples_to_settle(pairs, margin) if outcome == "INCONCLUSIVE" else None,
    )
