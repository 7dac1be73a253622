"""Holds each output of a run, at one batch size, against the reference's."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.distance import measure_distance
from binfeed.verdict.comparison.result import OutputComparison, Row
from binfeed.verdict.tasks import tensor
from binfeed.verdict.tasks.figures import PairedDifference
from binfeed.verdict.tasks.task import Findings, OutputPair


class Judged(NamedTuple):
    """A row, the findings on its main output, and each sample's largest relative error in any output."""

    row: Row
    findings: Findings
    errors: NDArray[np.float64]


def judge(pairing: Pairing, batch_size: int) -> Judged:
    """Hold one batch size of the run against the reference's same size, or else its first."""
    reference, run = pairing.reference, pairing.run
    reference_size = batch_size if batch_size in reference.outputs else next(iter(reference.outputs))
    compared, all_findings, errors = [], [], np.zeros(len(pairing.order))
    figure = None
    for ours, theirs in pairing.partners.items():
        info = reference.run.outputs[ours]
        if theirs is None:
            compared.append(OutputComparison(name=info.name, fault="the run lacks it"))
            continue
        before, after = reference.every_output[reference_size][ours], run.every_output[batch_size][theirs]
        if before[0].size == after[0].size and before.ndim != after.ndim and 2 in (before.ndim, after.ndim):
            # A raw file holds the values without their shape.
            info = info if before.ndim > 2 else run.run.outputs[theirs]
            before, after = (each.reshape(-1, *info.shape) for each in (before, after))
        pair = OutputPair(
            reference.sources,
            before,
            after,
            pairing.order,
            pairing.distinct,
            channels_last=reference.channels_last,
        )
        if ours:
            findings = tensor.TASK.explain(pair)
        else:  # the main output
            pair = _with_classes(pair, pairing)
            findings, figure = pairing.task.explain(pair), _paired_figure(pair, pairing)
        distance = measure_distance(pair, findings.class_axis)
        errors = np.maximum(errors, distance[1]) if distance else errors
        shapes = f"it is {list(before.shape[1:])} in the reference and {list(after.shape[1:])} in the run"
        all_findings.append(findings)
        compared.append(
            OutputComparison(
                name=info.name,
                difference=distance and distance[0],
                agreement=findings.agreement,
                shares=dict(findings.shares),
                fault=None if distance else shapes,
                holds_class_numbers=before.dtype.kind in "iu" and before[0].squeeze().ndim in (0, 2),
            )
        )
    compared += [
        OutputComparison(name=name, fault="it has no row of a fixed shape for each sample")
        for name in reference.run.unstored_outputs
    ]
    main = all_findings[0]
    row = Row(
        batch_size=batch_size,
        reference_batch_size=reference_size,
        changed=len(main.changes),
        figure=figure,
        outputs=compared[0].difference,
        each_output=compared,
        class_losses=list(main.class_losses),
        cautions=[caution for findings in all_findings for caution in findings.cautions],
    )
    return Judged(row, main, errors)


def _paired_figure(pair: OutputPair, pairing: Pairing) -> PairedDifference | None:
    task = pairing.task
    if pair.labels is None or not (task.reads(pair.reference[0]) and task.reads(pair.run[0])):
        return None
    before = task.score(pair.reference, pairing.reference.samples, pair.label_offset)
    after = task.score(
        pair.run, pairing.run.samples, pair.label_offset + pair.column_shift - pairing.label_shift
    )
    return task.difference(before, {name: each[pair.order] for name, each in after.items()}, pair.distinct)


def _with_classes(pair: OutputPair, pairing: Pairing) -> OutputPair:
    """Say how the main outputs' columns meet each other and the labels."""
    labels, offset = pairing.reference.labels, pairing.reference.run.label_offset
    if pairing.no_figure_reason:
        labels, offset = None, max(offset, pairing.label_shift - pairing.column_shift)
    return replace(
        pair,
        labels=labels,
        is_labelled=pairing.reference.labels is not None,
        label_offset=offset,
        column_shift=pairing.column_shift,
    )
