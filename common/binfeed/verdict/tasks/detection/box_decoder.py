"""Turns a detector's outputs into the boxes that a run stores, and doubts a reading that the labels belie."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from binfeed.core.boxes import Objects
from binfeed.core.decoding import DECODERS, Decoding, split_decoder
from binfeed.core.errors import BinfeedError
from binfeed.core.publishing import Draft
from binfeed.core.sample import Geometry
from binfeed.core.text import some_names, tensor_type
from binfeed.verdict.tasks.detection import numbering
from binfeed.verdict.tasks.detection.boxes import (
    CLASS_COLUMN,
    COLUMNS,
    BoxFormat,
    Detections,
    Floats,
    Truths,
    to_corners,
    whole_tensor,
)
from binfeed.verdict.tasks.detection.coco_results import RESULTS, write_results
from binfeed.verdict.tasks.detection.decoders import LAYOUTS, Candidates, Layout, Outputs, own_layout
from binfeed.verdict.tasks.detection.misreading import Review
from binfeed.verdict.tasks.detection.nms import suppress
from binfeed.verdict.tasks.detection.numbering import CLASS_MAP, Numbering
from binfeed.verdict.tasks.task import DOUBTFUL_LABELS, Decoder, Scoring

_MOST_CANDIDATES = 30_000
_HIGHEST_SCORE = 1.05  # a quantised sigmoid can pass 1 by a step
_CLASS_LIMIT = 1 << 22  # float32 holds these exactly, and the labels after them
_REVIEWED_PICTURES = 500
_OTHER_CLASSES = "the set's classes are not the model's"


class BoxDecoder(Decoder):
    """Keeps each picture's best boxes. Their classes are the model's until `finish` makes them the set's."""

    name = "detections"
    target_type = Objects

    def __init__(self, examples: Outputs, scoring: Scoring) -> None:
        super().__init__(scoring)
        batch_set, given = scoring.batch_set, scoring.decoding
        self._size = batch_set.picture_size
        self._decoder, self._words = _named_decoder(scoring)
        self._with_our_classes: list[str] = []
        self._layout = layout = self._find_layout(examples)
        units = layout.box_format.units
        if units == "pixels" and layout.is_final and {"size", "size-wh", "scale"} & {*scoring.input_kinds}:
            units = "picture"  # which is what a model is told the picture's size for
        elif units == "normalized" and "mask" in scoring.input_kinds:
            units = "picture-normalized"  # DETR measures within what its mask leaves
        self._format = BoxFormat(
            self._words.get("form", layout.box_format.form), self._words.get("units", units)
        )
        most = layout.most_boxes
        if layout.is_final and self._decoder in DECODERS:
            most = max(most, len(examples[layout.outputs[0]]))
        self._threshold = layout.score_threshold if given.score_threshold is None else given.score_threshold
        self._nms_iou = layout.nms_iou if given.nms_iou is None else given.nms_iou
        self.reads, self.has_comparable_outputs = layout.outputs, not layout.is_final
        self.example = np.zeros((given.max_detections or most, COLUMNS), np.float32)
        self._numbering: Numbering | None = None
        self._most_given = 0
        if self.no_accuracy_reason is None and not self._used_labels:
            self.no_accuracy_reason = "the labels hold no object"

    @property
    def decoding(self) -> Decoding:
        return Decoding(
            decoder=f"{self._decoder}:{self._format}",
            score_threshold=self._threshold,
            nms_iou=self._nms_iou,
            max_detections=len(self.example),
        )

    def _find_layout(self, examples: Outputs) -> Layout:
        if self._decoder and self._decoder not in LAYOUTS:
            return own_layout(self._decoder, examples)
        layouts = {name: layout for name, find in LAYOUTS.items() if (layout := find(examples, self._size))}
        classes = len(self.scoring.batch_set.class_names)
        likely = [name for name, each in layouts.items() if each.is_likely]
        self._with_our_classes = [name for name in likely if layouts[name].class_count == classes]
        if self._decoder in layouts:
            return layouts[self._decoder]
        flag, model = self.scoring.decoder_flag, self.scoring.model_name
        shapes = [f"{name} {tensor_type(each.dtype, each.shape)}" for name, each in examples.items()]
        fault = f"{model} does not say how its outputs become boxes"
        if self._decoder:
            fault = f"The decoder {self._decoder} does not fit {model}"
        way_out = f"No decoder fits them. Give {flag} a function of your own, as FILE.py:NAME."
        if fitting := self._with_our_classes or likely:
            way_out = (
                f"They fit {flag} {' or '.join(fitting)}. Name the model's own, or a function of yours as "
                "FILE.py:NAME."
            )
        raise BinfeedError(f"{fault}. For one picture it gives {some_names(shapes, 8)}. {way_out}")

    def decode(self, outputs: Outputs, first: int) -> NDArray[np.float32]:
        arrays = [outputs[name] for name in self.reads]
        stored = np.zeros((len(arrays[0]), *self.example.shape), np.float32)
        stored[..., CLASS_COLUMN] = -1
        for row, own in enumerate(zip(*arrays, strict=True), first):
            with np.errstate(all="ignore"):
                try:
                    found = self._layout.read(*(_widened(each) for each in own))
                    if not all(np.isfinite(each).all() for each in found if each is not None):
                        stored[row - first] = np.nan  # which the run reports as for any output
                        continue
                    stated, scores, classes = self._best(found, row)
                except (IndexError, ValueError) as error:
                    shapes = ", ".join(tensor_type(each.dtype, each.shape) for each in own)
                    raise self._misfit(row, f"{shapes}, unlike the first picture's") from error
            stored[row - first, : len(scores)] = np.column_stack(
                [self._corners(stated, row), scores, classes, stated]
            )
        return stored

    def _best(self, found: Candidates, row: int) -> tuple[Floats, Floats, NDArray[Any]]:
        """Choose the boxes to keep, and give them with their scores and classes, the best first."""
        if found.classes is None:
            boxes, classes = np.divmod(np.flatnonzero(found.scores > self._threshold), found.scores.shape[1])
            scores = found.scores[boxes, classes]
        else:
            boxes = np.flatnonzero((found.scores > self._threshold) & (found.classes >= 0))
            scores, classes = found.scores[boxes], found.classes[boxes]
        if scores.max(initial=0) > _HIGHEST_SCORE:
            raise self._misfit(row, f"a score of {scores.max():.3g}, which is no probability")
        if len(odd := classes[(classes % 1 != 0) | (classes >= _CLASS_LIMIT)]):
            raise self._misfit(
                row, f"{odd[0]:.6g} as a class, which is no whole number below {_CLASS_LIMIT:,}"
            )
        order = np.argsort(-scores, kind="stable")[:_MOST_CANDIDATES]
        stated = np.asarray(found.boxes[boxes[order]], np.float64)
        kept: Any = slice(len(self.example))
        if self._nms_iou is None:
            self._most_given = max(self._most_given, len(order))
        else:
            kept = suppress(
                to_corners(stated, self._format.form), classes[order], self._nms_iou, len(self.example)
            )
        return stated[kept], scores[order][kept], classes[order][kept]

    def _misfit(self, row: int, what: str) -> BinfeedError:
        return BinfeedError(
            f"Read as {self._decoder}, {self.scoring.model_name} gives "
            f"{self.scoring.batch_set.sources[row]} {what}. Check {self.scoring.decoder_flag}, and that any "
            "integer outputs are dequantised."
        )

    def _geometry(self, row: int) -> Geometry:
        batch_set = self.scoring.batch_set
        if (geometry := batch_set.geometry_at(row)) is None:
            if self.is_labelled:
                raise BinfeedError(
                    f"{batch_set.path} does not say where its pictures lie in the tensors, so boxes cannot "
                    "be held against its labels. Copy its .binfeed folder whole, with geometry.jsonl."
                )
            return whole_tensor(self._size)
        height, width, _, _, box_height, box_width = geometry
        scale = min(self._size[0] / height, self._size[1] / width)
        is_letterboxed = max(abs(height * scale - box_height), abs(width * scale - box_width)) < 1.001
        if self._layout.has_one_scale and is_letterboxed:
            return geometry._replace(box_height=height * scale, box_width=width * scale)
        return geometry

    def _corners(self, stated: Floats, row: int, box_format: BoxFormat | None = None) -> Floats:
        geometry = self._geometry(row)
        corners = (box_format or self._format).corners(stated, geometry, self._size)
        return corners.clip(0, (geometry.width, geometry.height) * 2) if self._layout.clips else corners

    def finish(self, stored: NDArray[Any], draft: Draft) -> None:
        is_first = self._numbering is None
        if not np.isfinite(stored[:, 0]).all():
            return
        classes = stored[..., CLASS_COLUMN]
        is_box = classes >= 0
        emitted = classes[is_box].astype(np.int64)
        self._numbering = self._numbering or self._settle_numbering(stored, np.unique(emitted))
        classes[is_box] = self._numbering.labels_of(emitted)
        if is_first:
            write_results(draft.file(RESULTS), stored, self.scoring.batch_set)

    def as_given(self, stored: NDArray[Any]) -> NDArray[Any]:
        return stored[..., 4:]

    @cached_property
    def _used_labels(self) -> set[int]:
        targets = (each for each in self.scoring.batch_set.targets if isinstance(each, Objects))
        return {box.label for target in targets for box in target.boxes if not box.crowd}

    def _settle_numbering(self, stored: NDArray[Any], emitted: NDArray[np.int64]) -> Numbering:
        batch_set, own, count = self.scoring.batch_set, self.scoring.model_classes, self._layout.class_count
        names, ids = (batch_set.class_names, batch_set.class_ids) if self.is_labelled else ((), ())
        used = self._used_labels
        usual = numbering.numberings(names, ids, len(names) or max([*used, *emitted.tolist(), 0]) + 1)
        own = own if count in (None, len(own)) else ()
        if word := self._words.get("numbering"):
            if word not in usual:
                raise BinfeedError(
                    f"The classes of {batch_set.path} cannot be numbered {word}. Use {', '.join(usual)}."
                )
            chosen = Numbering(word, usual[word])
        else:
            chosen = (
                numbering.by_names(usual, names, own, used)
                or (numbering.by_count(usual, names, used, count) if count else None)
                or (numbering.by_gaps(usual, emitted) if names else None)
                or Numbering(self._layout.numbering, usual[self._layout.numbering])
            )
            if chosen.name != "from-0":
                how = "by the model's own names" if chosen.name == numbering.BY_NAME else f"as {chosen.name}"
                self.scoring.remarks.note(f"The model's class numbers are read {how}.")
        self.class_names = names or (own if chosen.name == "from-0" else ())
        if self.no_accuracy_reason is None:
            self._review(stored, chosen, usual)
        return chosen

    def _review(self, stored: NDArray[Any], chosen: Numbering, usual: dict[str, NDArray[np.int64]]) -> None:
        """Withhold the figures if the labels show that the boxes or their classes are misread."""
        rows = range(0, len(stored), -(-len(stored) // _REVIEWED_PICTURES))
        samples = self.samples()
        pictures = {row: (Detections.of(stored[row]).confident, Truths.of(samples[row])) for row in rows}
        review, flag = Review(pictures, self._corners, self._format), self.scoring.decoder_flag
        if chosen.fault and self._with_our_classes:
            way_out = (
                f"Its outputs have the set's classes under {flag} {' or '.join(self._with_our_classes)}. "
                "Pass that"
            )
            self.withhold(DOUBTFUL_LABELS, _OTHER_CLASSES, chosen.fault, way_out)
        elif found := review.of_boxes() or review.of_classes(chosen, usual):
            words = ",".join({**self._words, **found.words}.values())
            way_out = f"If so, pass {flag} {self._decoder}:{words}" if found.words else CLASS_MAP
            reason = f"the predictions fit the labels far better if {found.premise}"
            self.withhold(DOUBTFUL_LABELS, reason, found.finding, way_out)
            self.label_fault = found.premise if self.no_accuracy_reason else None
        elif chosen.fault:
            self.withhold(DOUBTFUL_LABELS, _OTHER_CLASSES, chosen.fault, CLASS_MAP)
        elif review.finds_few:
            self.scoring.remarks.note(
                f"Few of the confident boxes lie on an object. Check the recipe, {flag} and the labels."
            )
        if (
            self._layout.is_final
            and not self.scoring.decoding.max_detections
            and self._most_given > len(self.example)
        ):
            finding = (
                f"The model gives a picture up to {self._most_given:,} boxes, and {len(self.example):,} are "
                "kept."
            )
            self.withhold(
                "many-boxes", "some boxes were left out", finding, f"Pass --max-detections {self._most_given}"
            )


def _named_decoder(scoring: Scoring) -> tuple[str, dict[str, str]]:
    """Give the decoder's name, or "", and its words. The model's own words count unless it is another."""
    own, given = (
        split_decoder(each) if each else ("", {})
        for each in (scoring.model_decoder, scoring.decoding.decoder)
    )
    if given[0] not in ("", own[0]):
        return given
    return own[0], own[1] | given[1]


def _widened(output: NDArray[Any]) -> NDArray[Any]:
    return output.astype(np.float32) if output.dtype == np.float16 else np.asarray(output)
