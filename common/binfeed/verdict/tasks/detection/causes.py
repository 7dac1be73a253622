"""Tries the usual faults of a ported detector, and names those that explain most of its loss."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import numpy as np

from binfeed.core.decoding import split_decoder
from binfeed.core.sample import Geometry
from binfeed.core.text import counted
from binfeed.verdict.tasks.detection.agreement import SAME_IOU, box_agreement, partners
from binfeed.verdict.tasks.detection.average_precision import average_precisions, mean_ap
from binfeed.verdict.tasks.detection.boxes import (
    BoxFormat,
    Detections,
    Floats,
    box_iou,
    to_xywh,
    whole_tensor,
)
from binfeed.verdict.tasks.detection.matching import match
from binfeed.verdict.tasks.task import OutputPair

_TRIED_PICTURES = 400
_LEAST_LOSS = 0.002  # of mAP
_LEAST_DISAGREEMENT = 0.02
_EXPLAINED = 0.6  # of the loss
_LEVELS_OF_A_BYTE = 256

_Move = Callable[[Floats, Geometry], Floats]
"""From the four numbers that the run gave for each box to corners in the picture."""


def confirmed_causes(
    pair: OutputPair, before: Sequence[Detections], after: Sequence[Detections]
) -> list[str]:
    """Give a sentence for each fault that a trial confirms."""
    if any(len(each.confident.scores) for each in before) and not any(len(each.scores) for each in after):
        return [
            "The run has no box at all, as no score is above its threshold. INT8 zeroes the scores where "
            "they share one scale with the boxes: export the two as separate outputs, or keep the last "
            "layers in float."
        ]
    trials = _Trials(pair, before, after)
    if trials.loss < (_LEAST_LOSS if trials.has_map else _LEAST_DISAGREEMENT):
        return [] if trials.has_map else list(_fainter_boxes(before, after))
    return [*trials.of_scores(), *trials.of_boxes(), *trials.of_classes()]


def _fainter_boxes(before: Sequence[Detections], after: Sequence[Detections]) -> Iterator[str]:
    """Tell of a threshold that costs mAP, but that leaves the confident boxes alone."""
    ours, theirs = (np.concatenate([each.scores for each in side]) for side in (before, after))
    if len(ours) and len(theirs) and np.mean(ours < theirs.min() / 2) > _LEAST_DISAGREEMENT:
        yield (
            f"The run has another score threshold: its lowest score is {theirs.min():.3g}, and the "
            f"reference's {ours.min():.3g}. That costs mAP, which only labels would show."
        )


class _Trials:
    """Measures the loss on some of the pictures: by mAP, or without labels by the boxes' agreement."""

    def __init__(self, pair: OutputPair, before: Sequence[Detections], after: Sequence[Detections]) -> None:
        rows = slice(None, None, -(-len(before) // _TRIED_PICTURES))
        self._before, self._after, self._run = before[rows], after[rows], pair.sides[1]
        self._samples, self.has_map = self._run.samples[rows], self._run.stats is not None
        self._geometries = [each.geometry or whole_tensor(self._run.picture_size) for each in self._samples]
        self._where = (
            "" if len(self._before) == len(before) else f"on {counted(len(self._before), 'picture')}, "
        )
        self.loss = self._loss_between(self._before, self._after)

    def _loss_between(self, before: Sequence[Detections], after: Sequence[Detections]) -> float:
        if not self.has_map:
            return 1 - box_agreement(list(map(partners, before, after))).share
        ours, theirs = (
            mean_ap(average_precisions(match(side, self._samples))) or 0 for side in (before, after)
        )
        return ours - theirs

    def _confirm(
        self, cause: str, before: Sequence[Detections], after: Sequence[Detections]
    ) -> Iterator[str]:
        """Yield the `cause`, which leads up to a result, if little loss is left between these boxes."""
        if (left := self._loss_between(before, after)) <= (1 - _EXPLAINED) * self.loss:
            result = f"{1 - left:.1%} of the confident boxes agree, not {1 - self.loss:.1%}"
            if self.has_map:
                result = f"the difference is {-100 * left:+z.2f} points, not {-100 * self.loss:+.2f}"
            yield f"{cause}, {self._where}{result}."

    def of_scores(self) -> Iterator[str]:
        scores, own = (np.concatenate([each.scores for each in side]) for side in (self._after, self._before))
        if not len(scores) or not (own < (lowest := scores.min())).any():
            return
        levels = np.unique(scores)
        steps = levels / lowest
        if len(levels) <= min(_LEVELS_OF_A_BYTE, len(scores) / 4) and np.allclose(
            steps, steps.round(), atol=0.02
        ):
            rounded = [each._replace(scores=(each.scores / lowest).round() * lowest) for each in self._before]
            cause = (
                f"The run's scores go in steps of {lowest:.3g}, so INT8 has zeroed the lower ones. Give the "
                "scores an output of their own, or keep the last layers in float. With the reference's "
                "rounded alike"
            )
            yield from self._confirm(cause, [each.where(each.scores > 0) for each in rounded], self._after)
            return
        cause = (
            f"The run has another score threshold: its lowest score is {lowest:.3g}, and the reference's "
            f"{own.min():.3g}. Give both the same. With the reference cut off there too"
        )
        yield from self._confirm(
            cause, [each.where(each.scores >= lowest) for each in self._before], self._after
        )

    def of_boxes(self) -> Iterator[str]:
        if not self._best_boxes:
            return
        moves = dict(self._moves())
        fits = {cause: self._fit(move) for cause, move in moves.items()}
        if fits[cause := max(fits, key=fits.__getitem__)] > self._fit(self._as_decoded) + 0.05:
            moved = [
                each._replace(corners=_clipped_like(own, moves[cause](each.stated, geometry), geometry))
                for own, each, geometry in zip(self._before, self._after, self._geometries, strict=True)
            ]
            yield from self._confirm(cause, self._before, moved)

    def of_classes(self) -> Iterator[str]:
        """Try the classes that the reference gives the same boxes."""
        votes = [np.zeros((0, 2), np.int64)]
        for before, after in zip(self._before, self._after, strict=True):
            ours, theirs = before.confident, after.confident
            own, other = np.nonzero(box_iou(ours.corners, theirs.corners) >= SAME_IOU)
            votes.append(np.column_stack([theirs.labels[other], ours.labels[own]]))
        pairs, counts = np.unique(np.concatenate(votes), axis=0, return_counts=True)
        meant = dict(pairs[np.argsort(counts, kind="stable")].tolist())  # the commonest comes last
        if changed := [number for number, label in meant.items() if number != label]:
            renumbered = [
                each._replace(labels=np.array([meant.get(n, n) for n in each.labels.tolist()], np.int64))
                for each in self._after
            ]
            cause = (
                f"The run numbers {counted(len(changed), 'class', 'classes')} otherwise. If that is meant, "
                "add a word to its --decoder, such as :coco91 or :from-1. With the reference's numbers"
            )
            yield from self._confirm(cause, self._before, renumbered)

    @cached_property
    def _best_boxes(self) -> list[tuple[Floats, Floats, Geometry]]:
        """Where both sides' best box has one class: the reference's corners, and the run's four numbers."""
        return [
            (before.corners[:1], after.stated[:1], geometry)
            for before, after, geometry in zip(self._before, self._after, self._geometries, strict=True)
            if len(before.labels) and np.array_equal(before.labels[:1], after.labels[:1])
        ]

    def _fit(self, move: _Move) -> float:
        return float(np.mean([box_iou(ours, move(stated, at)) for ours, stated, at in self._best_boxes]))

    @cached_property
    def _format(self) -> BoxFormat:
        _, words = split_decoder(str(self._run.decoding.decoder))
        return BoxFormat(words["form"], words["units"])

    def _as_decoded(self, stated: Floats, geometry: Geometry) -> Floats:
        return self._format.corners(stated, geometry, self._run.picture_size)

    def _moves(self) -> Iterator[tuple[str, _Move]]:
        decoder, _ = split_decoder(str(self._run.decoding.decoder))
        for other in BoxFormat.every():
            cause = f"The run's boxes are {other}, and not {self._format}. With --decoder {decoder}:{other}"
            yield cause, partial(other.corners, size=self._run.picture_size)
        ours = np.concatenate([corners for corners, _, _ in self._best_boxes])
        theirs = np.concatenate([self._as_decoded(stated, at) for _, stated, at in self._best_boxes])
        ratios = np.median(to_xywh(theirs)[:, 2:] / np.maximum(to_xywh(ours)[:, 2:], 1), axis=0)
        if (ratios <= 0).any():
            return
        scale = " by ".join(dict.fromkeys(f"{ratio:.3g}" for ratio in ratios))
        for what, anchor in _ANCHORS.items():
            cause = (
                f"The run's boxes have another scale: their {what} are {scale} times the reference's. "
                "Scaled back"
            )
            yield cause, partial(self._scaled, np.tile(ratios, 2), anchor)

    def _scaled(self, ratios: Floats, anchor: _Move, stated: Floats, geometry: Geometry) -> Floats:
        corners = self._as_decoded(stated, geometry)
        fixed = np.tile(anchor(corners, geometry), 2)
        return fixed + (corners - fixed) / ratios


_ANCHORS: dict[str, _Move] = {
    "coordinates": lambda corners, _: np.zeros((1, 2)),
    "coordinates in the tensor": lambda corners, geometry: geometry.to_picture(np.zeros((1, 4)))[:, :2],
    "sides, about the centre,": lambda corners, _: (corners[:, :2] + corners[:, 2:]) / 2,
    "sides, from the top left,": lambda corners, _: corners[:, :2],
}
"""The point that stays in place when a box is scaled."""


def _clipped_like(reference: Detections, corners: Floats, geometry: Geometry) -> Floats:
    """Cut boxes off at the picture's edges, unless the reference's go beyond them."""
    edges = (geometry.width, geometry.height) * 2
    is_within = (reference.corners >= 0).all() and (reference.corners <= edges).all()
    return corners.clip(0, edges) if is_within else corners
