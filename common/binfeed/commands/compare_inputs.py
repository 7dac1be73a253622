"""compare-inputs: whether someone's files hold a set's tensors, and if not, which recipe made them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray

from binfeed.batches.format import Record
from binfeed.batches.reader import BatchSet, open_batches, require_outside_sets
from binfeed.commands.input_errors import step_errors
from binfeed.commands.sources import open_source
from binfeed.core.arrays import agree
from binfeed.core.errors import BinfeedError, BrokenSampleError
from binfeed.core.extras import has_extra, import_cv2
from binfeed.core.ownership import require_outside
from binfeed.core.progress import note
from binfeed.core.text import counted, reason_table, some_names, tensor_type
from binfeed.data.images.search.colour_range import ColourRange, find_colour_range, in_range
from binfeed.data.images.search.geometry import Picture, Probe, find_geometry, least_rough_error
from binfeed.data.images.search.padding import find_padding
from binfeed.data.images.search.values import find_values, grey_levels
from binfeed.data.images.source import ImageFiles, image_producer
from binfeed.recipes.quantisation import Quantisation
from binfeed.recipes.recipe import Dtype, ImageRecipe, Library
from binfeed.reports import contact_sheet
from binfeed.reports.input_pictures import Pair, draw_inputs
from binfeed.reports.inputs import InputComparison, LeftOver
from binfeed.reports.pictures import spread
from binfeed.runtime.vendors.tensor_files import LARGEST_INPUT, Row, TensorFiles, list_tensor_files
from binfeed.runtime.vendors.tensor_match import Agreement, as_planes, match_tensors, readings, thumbnail
from binfeed.runtime.vendors.tensor_turns import TURNS, UPRIGHT, Turn

_PROBES, _TURNED_PROBES = 6, 4
_ROUNDS = 5
_READINGS_TRIED = 4
_LOOK_ALIKES = 4
# Shares of a tensor's deviation that a picture's best crop leaves unexplained.
_SURELY_ITS_PICTURE, _PERHAPS_ITS_PICTURE, _NEARLY_EXACT = 0.35, 0.8, 0.1
_CLEARLY_BETTER = 0.8  # of the upright error, since a symmetric picture fits its mirror image too


def compare_inputs(batches: Path, theirs: Path, data: Path, png: Path) -> InputComparison:
    """Compare someone's input files with a set's tensors, and search for the recipe of those that differ.

    Args:
        batches: The set.
        theirs: The folder of raw or .npy files.
        data: The dataset that the set was made from.
        png: Where to draw some pairs, if they differ.
    """
    batch_set = open_batches(batches)
    files = list_tensor_files(theirs)
    source = open_source(data)
    base = batch_set.image_recipe
    as_ours = TensorFiles(theirs, files, batch_set.dtype, batch_set.sample_shape)
    stored = _stored_tensors(batch_set)
    found = None
    if all(as_ours.counts):
        agreement = match_tensors(as_ours, batch_set, stored)
        found = InputComparison(
            batch_set=batch_set, data=data, agreement=agreement, are_the_sets=True, base=base, recipe=base
        )
        if found.same:
            return found
    for _ in batch_set.read():  # by its checksums, so that they are not blamed for a damaged set
        pass
    if base is None or not isinstance(source, ImageFiles):
        if found is None:
            raise _no_reading(as_ours)
        untried = "Other recipes are tried only for image files that were preprocessed without --config."
        return replace(found, untried=[untried])
    search = _Search(batch_set, base, source, stored)
    found = search.with_errors(search.explain(as_ours, found))
    try:
        require_outside_sets(png, "--png")
        require_outside(data, png, "--png")
        contact_sheet.require_replaceable(png)
        draw_inputs(found, search.pairs_to_draw(found), png)
    except BinfeedError as error:  # the finding matters more
        note(f"There are no pictures. {error}")
        return found
    return replace(found, png=png)


def _stored_tensors(batch_set: BatchSet) -> Callable[[int], NDArray[Any]]:
    data = lru_cache(1)(lambda file: np.asarray(batch_set[file].data))
    return lambda sample: data(sample // batch_set.batch_size)[sample % batch_set.batch_size]


def _no_reading(as_ours: TensorFiles) -> BinfeedError:
    expected, misfits = tensor_type(as_ours.dtype, as_ours.shape), as_ours.misfits
    return BinfeedError(
        f"{counted(len(misfits), 'file')} in {as_ours.folder} cannot be whole samples of {expected}, and no "
        f"other type or size fits them all:\n{reason_table(misfits, 10)}\n"
        "Copy them again. If they have another shape, save them as .npy files, which state it."
    )


class _Search:
    """Fits a recipe to a few tensors, holds it against all, and fits again with those that it fails."""

    def __init__(
        self,
        batch_set: BatchSet,
        base: ImageRecipe,
        source: ImageFiles,
        stored: Callable[[int], NDArray[Any]],
    ) -> None:
        self._set, self._base, self._source, self._stored = batch_set, base, source, stored
        by_source = {record.source: record for record in source.files.files}
        if missing := [name for name in batch_set.sources if name not in by_source]:
            raise BinfeedError(
                f"{source.name} lacks {len(missing):,} of the pictures of {batch_set.path}: "
                f"{some_names(missing)}. Give --data what the set was made from."
            )
        self._records = [by_source[name] for name in batch_set.sources]
        self._libraries: list[Library] = ["pillow"]
        self._untried: list[str] = []
        try:
            import_cv2("Trying OpenCV's resize")
            self._libraries.append("opencv")
        except BinfeedError as error:
            self._untried.append(str(error))
        self._picture = lru_cache(2 * _PROBES)(lambda sample: Picture(source.store, self._records[sample]))
        self._probes: dict[Row, tuple[int, Probe]] = {}

    def explain(self, as_ours: TensorFiles, found: InputComparison | None) -> InputComparison:
        """Give the best explanation. `found` is how the files agree with the set, if they have its size."""
        if found and found.exact:
            return found
        tensors, start = self._choose_reading(as_ours)
        paired, extra = tensors.paired(self._set)
        places = {row: sample for sample, row in paired.items()}
        best = found if found and found.agreement.samples else None
        for _ in range(_ROUNDS):
            recipe, colour_range = self._fit(start)
            tensor_of = self._producing(recipe, colour_range)
            agreement = Agreement(tensors, places, {}, extra, identical=False)
            if any(agree(tensors.read(row), tensor_of(sample)) for row, (sample, _) in self._probes.items()):
                agreement = match_tensors(tensors, self._set, tensor_of)
            if best is None or len(agreement.samples) > len(best.agreement.samples):
                best = InputComparison(
                    batch_set=self._set,
                    data=self._source.path,
                    agreement=agreement,
                    are_the_sets=False,
                    base=self._base,
                    recipe=recipe,
                    colour_range=colour_range,
                    untried=self._untried,
                )
            fresh = [row for row in agreement.unexplained if row not in self._probes]
            if not (agreement.samples and (more := self._identify(tensors, start, places, fresh, 2))):
                break
            self._probes |= more
        assert best is not None
        errors = [probe.error(recipe) for _, probe in self._probes.values()]
        if not best.agreement.samples and min(errors) > _PERHAPS_ITS_PICTURE:
            unlike = (
                "They look like none of the set's pictures, whatever their type and layout are taken to be."
            )
            return replace(found or replace(best, recipe=start, colour_range=None), untried=[unlike])
        return best if best.exact else replace(best, left_over=self._left_over(best))

    def _choose_reading(self, as_ours: TensorFiles) -> tuple[TensorFiles, ImageRecipe]:
        """Find the files' type, shape and turn, as a recipe to start from, and take the first probes."""
        base, tried = self._base, []
        for tensors in readings(as_ours.folder, as_ours.files, self._set, base)[:_READINGS_TRIED]:
            places = {row: sample for sample, row in tensors.paired(self._set)[0].items()}
            tensors = replace(tensors, turn=self._choose_turn(tensors, places))
            start = _start(base, tensors)
            if probes := self._identify(tensors, start, places, list(places), _PROBES):
                errors = [
                    least_rough_error(probe, start, _SURELY_ITS_PICTURE) for _, probe in probes.values()
                ]
                errors += [_PERHAPS_ITS_PICTURE] * (min(_PROBES, len(places)) - len(probes))
                tried.append((float(np.mean(errors)), tensors, start, probes))
                if tried[-1][0] < _SURELY_ITS_PICTURE:
                    break
        if not (tried or all(as_ours.counts)):
            raise _no_reading(as_ours)
        if not tried:
            raise BinfeedError(
                f"The files in {as_ours.folder} are not the set's tensors, and cannot be read as pictures of "
                "any type: they hold NaN, infinite or huge values. Check their byte order."
            )
        _, tensors, start, self._probes = min(tried, key=lambda each: each[0])
        return tensors, start

    def _choose_turn(self, tensors: TensorFiles, places: Mapping[Row, int]) -> Turn:
        """Find the turn by which some tensors are most like their own pictures, or their look-alikes."""
        rows = list(places)
        errors = dict.fromkeys(TURNS, 0.0)
        for row in (rows[index] for index in spread(len(rows), _TURNED_PROBES)):
            if not (abs((stored := tensors.read(row)).astype(np.float64)) < LARGEST_INPUT).all():
                continue
            for turn in TURNS:
                planes = as_planes(turn.undo(stored, tensors.layout), tensors.layout)
                start = _start(self._base, replace(tensors, turn=turn))
                error = self._probe(places[row], planes, start, _NEARLY_EXACT)[0]
                if turn == UPRIGHT and error < _NEARLY_EXACT:
                    break  # such a row speaks for no turn
                alike = int(np.argmax(self._thumbnails @ thumbnail(planes)))
                if alike != places[row]:
                    error = min(error, self._probe(alike, planes, start, _NEARLY_EXACT)[0])
                errors[turn] += error
        best = min(TURNS, key=errors.__getitem__)
        return best if errors[best] < _CLEARLY_BETTER * errors[UPRIGHT] else UPRIGHT

    def _identify(
        self,
        tensors: TensorFiles,
        start: ImageRecipe,
        places: Mapping[Row, int],
        rows: Sequence[Row],
        count: int,
    ) -> dict[Row, tuple[int, Probe]]:
        """Make probes of some `rows`, each with the picture in its place, or else one that looks like it."""
        found = []
        for row in (rows[index] for index in spread(len(rows), count)) if rows else ():
            planes = as_planes(tensors.read(row), start.layout)
            if not (abs(planes.astype(np.float64)) < LARGEST_INPUT).all():
                continue
            tried = [self._probe(places[row], planes, start)]
            if tried[0][0] > _SURELY_ITS_PICTURE:
                alike = np.argsort(-self._thumbnails @ thumbnail(planes))[:_LOOK_ALIKES].tolist()
                for sample in (sample for sample in alike if sample != places[row]):
                    tried.append(self._probe(sample, planes, start))
                    if tried[-1][0] < _SURELY_ITS_PICTURE:
                        break
            found.append((row, *min(tried, key=lambda each: each[0])))
        likely = [each for each in found if each[1] < _PERHAPS_ITS_PICTURE]
        return {row: (sample, probe) for row, _, sample, probe in likely or found}

    def _probe(
        self, sample: int, planes: NDArray[Any], start: ImageRecipe, enough: float = _SURELY_ITS_PICTURE
    ) -> tuple[float, int, Probe]:
        try:
            probe = Probe(self._picture(sample), planes)
        except BrokenSampleError as error:
            raise self._broken(self._records[sample], error) from error
        return least_rough_error(probe, start, enough), sample, probe

    @cached_property
    def _thumbnails(self) -> NDArray[np.float32]:
        samples = range(self._set.sample_count)
        return np.stack([thumbnail(as_planes(self._stored(sample), self._base.layout)) for sample in samples])

    def _fit(self, start: ImageRecipe) -> tuple[ImageRecipe, ColourRange | None]:
        probes = [probe for _, probe in self._probes.values()]
        recipe = find_values(probes, find_geometry(probes, start, self._libraries))
        recipe, colour_range = find_colour_range(probes, recipe, start)
        recipe = find_padding(probes, recipe, start)
        tensor_of = self._producing(recipe, colour_range)
        # Its pixels are within a level or two of Pillow's, and it takes seconds to import.
        is_near_miss = any(
            probe.error(recipe) < _NEARLY_EXACT
            and not agree(probe.planes, as_planes(tensor_of(sample), recipe.layout))
            for sample, probe in self._probes.values()
        )
        if "torchvision" not in self._libraries and is_near_miss and has_extra("timm"):
            self._libraries.append("torchvision")
            return self._fit(start)
        return recipe, colour_range

    def _producing(
        self, recipe: ImageRecipe, colour_range: ColourRange | None
    ) -> Callable[[int], NDArray[Any]]:
        producer = image_producer(self._source.store, recipe, None)
        producer.prepare(self._set.sample_count)
        levels = in_range(np.arange(256), colour_range).round().astype(np.uint8)

        def tensor_of(sample: int) -> NDArray[Any]:
            tensor = np.empty(recipe.sample_shape, recipe.dtype)
            try:
                if colour_range:
                    producer.store(levels[self._picture(sample).pixels[recipe.exif]], tensor)
                else:
                    producer.fill(self._records[sample], tensor)
            except BrokenSampleError as error:
                raise self._broken(self._records[sample], error) from error
            return tensor

        return tensor_of

    def _broken(self, record: Record, error: BrokenSampleError) -> BinfeedError:
        return BinfeedError(f"{record.source} in {self._source.name} cannot be used: {error}. Restore it.")

    def _shown(self, agreement: Agreement) -> dict[Row, int]:
        """Choose some rows that are not the set's, each with its sample as far as that is known."""
        known = {**agreement.places, **{row: sample for row, (sample, _) in self._probes.items()}}
        known |= agreement.samples
        rows = agreement.unexplained or list(agreement.places)
        probed = [row for row in self._probes if row in rows][-_PROBES:]
        return {row: known[row] for row in probed or [rows[index] for index in spread(len(rows), _PROBES)]}

    def _gaps(self, found: InputComparison, shown: Mapping[Row, int]) -> dict[Row, NDArray[np.float64]]:
        """Give the grey levels [channels, height, width] by which the shown rows miss what was found."""
        recipe, gaps = found.recipe or self._base, {}
        tensor_of = self._producing(recipe, found.colour_range)
        for row, sample in shown.items():
            tensors = (found.agreement.tensors.read(row), tensor_of(found.agreement.samples.get(row, sample)))
            theirs, ours = (grey_levels(as_planes(tensor, recipe.layout), recipe) for tensor in tensors)
            gaps[row] = abs(theirs - ours)
        return gaps

    def _left_over(self, found: InputComparison) -> LeftOver | None:
        shown = self._shown(found.agreement)
        gaps = [gap for gap in self._gaps(found, shown).values() if (gap < LARGEST_INPUT**2).all()]
        return (
            LeftOver(float(np.sqrt(np.square(gaps).mean())), float(np.max(gaps)), len(gaps)) if gaps else None
        )

    def with_errors(self, found: InputComparison) -> InputComparison:
        """Add the error that each differing step causes in the probes' pictures."""
        samples = [sample for sample, _ in self._probes.values()][:_PROBES]

        def make(recipe: ImageRecipe, colour_range: ColourRange | None) -> list[NDArray[Any]]:
            return list(map(self._producing(recipe, colour_range), samples))

        return replace(found, errors=step_errors(found, make))

    def pairs_to_draw(self, found: InputComparison) -> list[Pair]:
        """Pair some rows with the set's tensors. If only the order differs, ours go by place."""
        assert found.recipe
        agreement = found.agreement
        shown = self._shown(agreement)
        if found.exact and not found.step_differences:
            moved = [row for row, sample in agreement.places.items() if agreement.samples[row] != sample]
            shown = {row: agreement.places[row] for row in moved[:_PROBES]} or shown
        gaps = self._gaps(found, shown)
        return [
            Pair(
                f"{self._set.sources[sample]} and {agreement.tensors.title(row)}",
                as_planes(self._stored(sample), self._base.layout),
                as_planes(agreement.tensors.read_as_stored(row), found.recipe.layout),
                gaps[row],
            )
            for row, sample in shown.items()
        ]


def _start(base: ImageRecipe, tensors: TensorFiles) -> ImageRecipe:
    """Give the set's recipe with the files' type and shape, once their turn is undone."""
    layout = tensors.layout
    channels, *size = tensors.shape if layout == "nchw" else (tensors.shape[2], *tensors.shape[:2])
    if tensors.turn.transposed:
        size.reverse()
    dtype = tensors.dtype.name if tensors.dtype.name in get_args(Dtype) else "float32"
    changes: dict[str, Any] = {"dtype": dtype, "layout": layout, "size": tuple(size)}
    changes["quantisation"] = (base.quantisation or Quantisation(1, 0)) if dtype == "int8" else None
    if channels != base.channels:
        changes["channel_order"] = "grey" if channels == 1 else "rgb"
        changes |= {"mean": base.mean[:1] * 3, "std": base.std[:1] * 3}
        changes["pad_value"] = base.pad_value and base.pad_value[:1] * 3
    return replace(base, **changes)
