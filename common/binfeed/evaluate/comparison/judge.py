"""Judges each batch size of a run against the reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.evaluate.comparison.align import Pairing
from binfeed.evaluate.comparison.result import OutputDifference, Row
from binfeed.evaluate.metrics.metric import Findings, OutputPair
from binfeed.evaluate.metrics.table import metric_named
from binfeed.evaluate.outputs import are_probabilities, row_chunks


def no_verdict_reason(pairing: Pairing) -> str | None:
    if pairing.reference.run.model.untrained:
        return "the models are untrained"
    if pairing.reference.labels is None:
        return "the samples have no labels"
    return pairing.reference.run.no_accuracy_reason or pairing.run.run.no_accuracy_reason


def judge(pairing: Pairing, batch_size: int, margin: float) -> tuple[Row, Findings]:
    """Hold one batch size of the run against the reference's same size, or else its first."""
    reference, run = pairing.reference, pairing.run
    reference_size = batch_size if batch_size in reference.outputs else next(iter(reference.outputs))
    labels, offset = reference.labels, reference.run.label_offset
    if no_verdict_reason(pairing):
        labels, offset = None, max(offset, pairing.label_shift - pairing.column_shift)
    before, after = reference.outputs[reference_size], run.outputs[batch_size]
    pair = OutputPair(reference.sources, before, after, pairing.order, labels, offset, pairing.column_shift)
    findings = metric_named(reference.run.metric).compare(pair, margin)
    apart = output_difference(before, after, pair.order, pair.column_shift) if pairing.same_classes else None
    row = Row(
        batch_size=batch_size,
        reference_batch_size=reference_size,
        changed=len(findings.changes),
        top1=findings.top1,
        outputs=apart,
    )
    return row, findings


def output_difference(
    reference: NDArray[Any], run: NDArray[Any], order: NDArray[np.int64], column_shift: int
) -> OutputDifference:
    """Measure how far apart two outputs are, over the columns that both have."""
    largest = worst = total = 0.0
    for rows in row_chunks(reference):
        ours = np.array(reference[rows, max(0, -column_shift) :], np.float64)
        theirs = np.array(run[order[rows], max(0, column_shift) :], np.float64)
        largest = max(largest, float(np.abs(ours - theirs).max()))
        cosines = _cosine_differences(ours, theirs)
        worst, total = max(worst, float(cosines.max())), total + float(cosines.sum())
    return OutputDifference(largest=largest, worst_cosine=worst, mean_cosine=total / len(reference))


def output_kind(scores: NDArray[Any]) -> str:
    """Name the kind of scores, since different kinds can rank the classes alike and still be far apart."""
    if scores.dtype.kind != "f":
        return f"{scores.dtype} values"
    return (
        "probabilities" if all(are_probabilities(scores[rows]) for rows in row_chunks(scores)) else "logits"
    )


def _cosine_differences(ours: NDArray[np.float64], theirs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Give 1 - cosine as half the squared distance of the unit vectors, which keeps small values.

    A row of zeros has no direction. It is 0 from another such row, and 1 from any other.
    """
    lengths = [np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None] for rows in (ours, theirs)]
    apart = ours / np.where(lengths[0], lengths[0], 1) - theirs / np.where(lengths[1], lengths[1], 1)
    one_is_zero = (lengths[0] == 0) != (lengths[1] == 0)
    return np.where(one_is_zero[:, 0], 1.0, np.einsum("ij,ij->i", apart, apart) / 2)
