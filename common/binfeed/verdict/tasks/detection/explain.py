"""What tells two detectors' runs apart: their agreement, the classes that one has lost, and its pictures."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from binfeed.core.boxes import Colour, draw_boxes
from binfeed.core.sample import Sample
from binfeed.core.sections import Captioned
from binfeed.core.text import counted, printable
from binfeed.verdict.tasks.detection.agreement import Partners, box_agreement, partners
from binfeed.verdict.tasks.detection.boxes import Detections, Floats, Truths, to_xywh, whole_tensor
from binfeed.verdict.tasks.detection.causes import confirmed_causes
from binfeed.verdict.tasks.detection.losses import Mistakes, loss_tables
from binfeed.verdict.tasks.statistics import lost_in_most
from binfeed.verdict.tasks.task import Findings, LostClass, OutputPair, Stats

_DRAWN_SIDE = 336
_SMALLEST_SIDE = 2  # pixels
_LABELLED, _SHARED, _ALONE = (255, 255, 255), (60, 220, 90), (255, 70, 70)

_Losses = Mapping[int, Sequence[float]]


def explain(pair: OutputPair) -> Findings:
    before = list(map(Detections.of, pair.reference))
    after = [Detections.of(pair.run[row]) for row in pair.order]
    paired, rows = list(map(partners, before, after)), np.flatnonzero(pair.distinct).tolist()
    agreement, blind_spot = box_agreement([paired[row] for row in rows]), _blind_spot(before)
    findings = Findings(
        agreement=replace(agreement, interval=(0.0, 1.0)) if blind_spot else agreement,
        shares={"of the confident boxes agree": agreement.share},
        cautions=confirmed_causes(pair, before, after),
        is_equal=not blind_spot and all(each.are_equal for each in paired),
        sample_errors=np.array([each.alone for each in paired], np.float64),
        draw=partial(_draw, pair, before, after, paired),
        drawn_side=_DRAWN_SIDE,
    )
    reference, run = pair.sides
    if reference.stats is None or run.stats is None:
        losses = _boxes_lost([before[row] for row in rows], [paired[row] for row in rows])
        lost_classes = partial(_lost_classes, losses, "the reference's boxes")
        return replace(
            findings, blind_spot=blind_spot, lost_classes=None if reference.is_labelled else lost_classes
        )
    truths = list(map(Truths.of, reference.samples))
    mistakes = Mistakes.of(before, truths), Mistakes.of(after, truths)
    more_mistakes = mistakes[1].per_picture - mistakes[0].per_picture
    return replace(
        findings,
        sample_errors=more_mistakes.clip(0) if more_mistakes.max() > 0 else findings.sample_errors,
        lost_classes=partial(_lost_classes, _objects_lost(reference.stats, run.stats, rows), "its objects"),
        sections=partial(loss_tables, (reference.stats, run.stats), mistakes),
    )


def _blind_spot(detections: Sequence[Detections]) -> str | None:
    """Say why agreement with this reference would prove nothing."""
    confident = [each.confident for each in detections]
    sides = to_xywh(np.concatenate([each.corners for each in confident]))[:, 2:]
    if not len(sides):
        return "the reference has no confident box"
    if np.mean(sides.min(axis=1) < _SMALLEST_SIDE) > 0.5:
        return "most of the reference's confident boxes are empty, as under another model's --decoder"
    if len(confident) > 1 and all(np.array_equal(each.stated, confident[0].stated) for each in confident):
        return "the reference gives every picture the same boxes"
    return None


def _boxes_lost(detections: Sequence[Detections], paired: Sequence[Partners]) -> _Losses:
    losses = defaultdict(list)
    for found, own in zip(detections, paired, strict=True):
        labels = found.confident.labels
        for label in set(labels.tolist()):
            losses[label].append(1 - own.reference[labels == label].mean())
    return losses


def _objects_lost(reference: Stats, run: Stats, rows: Sequence[int]) -> _Losses:
    """Give each class's loss of recall at an IoU of 0.5, in each picture that has it."""
    objects = reference["truths"][..., 0]
    net_loss = np.zeros(objects.shape)
    for stats, sign in ((reference, 1), (run, -1)):
        pictures, places = np.nonzero(stats["hits"][..., 0] & 1)
        np.add.at(net_loss, (pictures, stats["labels"][pictures, places]), sign)
    objects, net_loss = objects[rows].T, net_loss[rows].T
    return {
        label: (lost[counts > 0] / counts[counts > 0]).tolist()
        for label, (lost, counts) in enumerate(zip(net_loss, objects, strict=True))
        if counts.any()
    }


def _lost_classes(losses: _Losses, what: str, margin: float) -> list[LostClass]:
    return [
        LostClass(label, f"of {what} in {count:,} of the {len(losses[label]):,} pictures that have it")
        for label, count in lost_in_most(losses, margin)
    ]


def _draw(
    pair: OutputPair,
    before: Sequence[Detections],
    after: Sequence[Detections],
    paired: Sequence[Partners],
    row: int,
    picture: NDArray[np.uint8],
    sample: Sample,
) -> Captioned:
    """Draw one picture with its labels and with each side's confident boxes."""
    height, width = picture.shape[:2]
    place, zoom = sample.geometry or whole_tensor((height, width)), _DRAWN_SIDE / max(height, width)
    small = np.asarray(
        Image.fromarray(picture).resize((max(1, round(width * zoom)), max(1, round(height * zoom))))
    )

    def frame(corners: Floats, captions: Sequence[str], colours: Sequence[Colour]) -> NDArray[np.uint8]:
        return draw_boxes(
            small, zip((place.to_tensor(corners) * zoom).tolist(), captions, colours, strict=True)
        )

    def name(label: int) -> str:
        return printable(pair.class_names[label]) if label < len(pair.class_names) else str(label)

    frames, own = {}, paired[row]
    if pair.sides[0].is_labelled:
        truths = Truths.of(pair.sides[0].samples[row])
        frames["labels"] = frame(
            truths.corners, list(map(name, truths.labels)), [_LABELLED] * len(truths.labels)
        )
    for title, found, is_paired in (("reference", before[row], own.reference), ("run", after[row], own.run)):
        shown = found.confident
        captions = [
            f"{name(label)} {score:.2f}" for label, score in zip(shown.labels, shown.scores, strict=True)
        ]
        frames[title] = frame(shown.corners, captions, [_SHARED if each else _ALONE for each in is_paired])
    lines = [f"{counted(own.alone, 'box', 'boxes')} on one side only, in red", printable(pair.sources[row])]
    return Captioned(np.stack(list(frames.values())), [*lines, ", ".join(frames)])
