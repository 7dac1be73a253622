"""Holds each output of a run, at one batch size, against the reference's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from binfeed.core.decoding import NO_DECODING
from binfeed.core.sample import Sample, TargetFile
from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.distance import measure_distance
from binfeed.verdict.comparison.result import OutputComparison, Role, Row
from binfeed.verdict.run_folder import StoredRun
from binfeed.verdict.tasks import tensor
from binfeed.verdict.tasks.figures import PairedDifference
from binfeed.verdict.tasks.task import Findings, OutputPair, ScoredSide, Stats, of_rows


class Judged(NamedTuple):
    """A row, its main output's `pair` and findings, and each sample's largest error, or the task's."""

    row: Row
    findings: Findings
    errors: NDArray[np.float64]
    pair: OutputPair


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
        if (
            before.ndim == after.ndim == 4
            and before.shape != after.shape
            and (ours or not pairing.task.figure_kinds)
        ):
            # A converter that takes channels last gives its maps so too.
            turned = np.moveaxis(after, 3, 1), np.moveaxis(after, 1, 3)
            after = next((each for each in turned if each.shape == before.shape), after)
        pair = OutputPair(
            reference.sources,
            before,
            after,
            pairing.order,
            pairing.distinct,
        )
        role: Role = "main" if info.metric != tensor.TASK.name and reference.run.decoding else "other"
        if ours:
            findings = tensor.TASK.explain(pair)
        else:
            is_reduced = info.reduced or run.run.outputs[theirs].reduced
            role = "predictions" if reference.run.decoding or is_reduced else "main"
            pair = _with_sides(_with_classes(pair, pairing), pairing, (reference_size, batch_size))
            main_pair = pair
            findings, figure = pairing.task.explain(pair), _paired_figure(pair, pairing)
        all_findings.append(findings)
        found = OutputComparison(
            name=info.name,
            role=role,
            agreement=findings.agreement,
            psnr=findings.psnr,
            shares=dict(findings.shares),
        )
        if role == "predictions":  # whose places mean nothing
            compared.append(replace(found, is_equal=findings.is_equal))
            continue
        distance = measure_distance(pair, findings.class_axis)
        errors = np.maximum(errors, distance[1]) if distance else errors
        shapes = f"it is {list(before.shape[1:])} in the reference and {list(after.shape[1:])} in the run"
        compared.append(
            replace(
                found,
                difference=distance and distance[0],
                fault=None if distance else shapes,
                holds_class_numbers=before.dtype.kind in "iu" and before[0].squeeze().ndim in (0, 2),
            )
        )
    unstored = "it has no row of a fixed shape for each sample"
    if reference.run.decoding:
        unstored = "no decoder reads it, and its rows follow the predictions' order"
    compared += [OutputComparison(name=name, fault=unstored) for name in reference.run.unstored_outputs]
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
    return Judged(row, main, errors if main.sample_errors is None else main.sample_errors, main_pair)


def _with_sides(pair: OutputPair, pairing: Pairing, batch_sizes: tuple[int, int]) -> OutputPair:
    """Score both main outputs, if they have figures to compare."""
    task, reference, run = pairing.task, pairing.reference, pairing.run
    before = after = None
    if pairing.no_figure_reason is None and task.reads(pair.reference[0]) and task.reads(pair.run[0]):
        if not issubclass(task.target_type, TargetFile):
            before = task.score(pair.reference, reference.samples, pair.label_offset)
            offset = pair.label_offset + pair.column_shift - pairing.label_shift
            after = task.score(pair.run, run.samples, offset)
        elif reference.run.task == run.run.task == task.name:
            before, after = reference.stats.get(batch_sizes[0]), run.stats.get(batch_sizes[1])
        after = after and of_rows(after, pair.order)

    def side(stored: StoredRun, samples: Sequence[Sample], stats: Stats | None) -> ScoredSide:
        record = stored.run
        return ScoredSide(
            samples=samples,
            stats=stats,
            is_labelled=task.is_labelled(samples),
            decoding=record.decoding or NO_DECODING,
            picture_size=record.batch_set.picture_size or (0, 0),
            channels_last=stored.channels_last,
            recipe=record.batch_set.parsed_recipe,
            output_range=record.output_range,
        )

    in_order = [run.samples[row] for row in pair.order.tolist()]
    sides = side(reference, reference.samples, before), side(run, in_order, after)
    return replace(pair, sides=sides, class_names=reference.run.class_names or run.run.class_names)


def _paired_figure(pair: OutputPair, pairing: Pairing) -> PairedDifference | None:
    before, after = (side.stats for side in pair.sides)
    return None if before is None or after is None else pairing.task.difference(before, after, pair.distinct)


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
