"""Any source to a batch set: a plan of its samples and tensors, and then the writing."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from binfeed.batches.existing import check_location
from binfeed.batches.format import Record, Settings, Tail, is_placed
from binfeed.batches.options import WriteOptions, Written
from binfeed.batches.plan import FileName, Naming, Request, file_namer, make_plan
from binfeed.batches.stream import StreamedSet
from binfeed.batches.writer import write_set
from binfeed.core.doubts import doubt, gathering_caveats
from binfeed.core.errors import UsageError
from binfeed.core.text import some_names
from binfeed.data.sources.selection import select_samples
from binfeed.data.sources.source import OutputSpec, Production, Source
from binfeed.recipes.catalog import BUILT_IN, find_recipe, named_for_its_steps
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.vendors.ck.layout import LISTS, ck_recipe, write_ck_set
from binfeed.runtime.vendors.volo_labels import default_label_file, require_replaceable, write_label_file

_DEFAULT_OPTIONS = WriteOptions()


@dataclass(frozen=True)
class SetPlan:
    """All that decides a set's bytes and identity, and the producer of its tensors. Nothing is on disk.

    `records` still holds what `options` excludes, so that the set can record it as left out.
    """

    settings: Settings
    records: Sequence[Record]
    options: WriteOptions
    file_name: FileName
    production: Production


@dataclass(frozen=True)
class Preprocessed:
    """A finished set, and what its summary tells besides.

    `ignored` counts the dataset's entries that are not samples, by a phrase for each kind.
    `method` is `Production.method`.
    """

    written: Written
    ignored: Mapping[str, int]
    noun: str = "image"
    method: str | None = None
    is_placed: bool = False


def plan_set(
    source: Source,
    *,
    recipe: ImageRecipe | None = None,
    batch_size: int | None = None,
    tail: Tail | None = None,
    naming: Naming = "index",
    exclude_file: Path | None = None,
    tuned: bool | None = None,
    options: WriteOptions = _DEFAULT_OPTIONS,
    out: Path | None = None,
) -> SetPlan:
    """Choose the samples, and find how to make their tensors. None stands for the source's default.

    `out` is where the set will be written, so that a wrong folder is refused before anything is decoded.
    """
    recipe = _recipe_for(source, recipe)
    batch_size, tail = batch_size or source.usual_batch_size(), tail or source.default_tail
    dataset, file_name = source.dataset, file_namer(naming, batch_size)
    with gathering_caveats() as of_selection:
        records, options = select_samples(
            dataset,
            options,
            label_file=source.label_file,
            exclude_file=exclude_file,
            suffixes=source.suffixes,
        )
        unknown = set(options.exclude) - {record.source for record in records}
        # A file that exists and is no sample, such as another split's, is rightly not in the set.
        if exclude_file and (unknown := {name for name in unknown if not os.path.isfile(name)}):
            doubt(
                "other-exclusions",
                f"What --exclude meant to leave out may still be in, as no {source.unit} has that name: "
                f"{some_names(sorted(unknown))}.",
                f"Correct or remove those lines of {exclude_file}",
            )
    known: dict[str, Any] = {
        "batch_size": batch_size,
        "tail": tail,
        "class_names": dataset.class_names,
        "class_ids": dataset.class_ids,
        "demo": dataset.demo,
    }
    shapeless = Settings(sample_shape=(1,), dtype="float32", layout="", recipe={}, versions={}, **known)
    request = Request(shapeless, records, frozenset(options.exclude), file_name, source.unit)
    if source.decodes_to_plan:
        files = make_plan(request).contents.files
        if out:
            check_location(out, {file.name for file in files})
    with gathering_caveats() as of_production:
        production = source.production(
            OutputSpec(records=request.wanted, recipe=recipe, tuned=tuned, naming=naming)
        )
    settings = Settings(
        sample_shape=production.sample_shape,
        dtype=production.dtype,
        layout=production.layout,
        recipe=production.recipe,
        versions=production.versions,
        subset=options.subset,
        caveats=tuple(dict.fromkeys([*source.caveats, *of_selection, *of_production])),
        **known,
    )
    return SetPlan(settings, records, options, file_name, production)


def stream_set(source: Source, **choices: Any) -> StreamedSet:
    """Give the set that `preprocess` would write, without writing it. `choices` are those of `plan_set`."""
    plan = plan_set(source, **choices)
    production = plan.production
    request = Request(
        plan.settings, plan.records, frozenset(plan.options.exclude), plan.file_name, source.unit
    )
    return StreamedSet(
        source.path, make_plan(request), production.producer, production.run, source.options.to_json()
    )


def _recipe_for(source: Source, recipe: ImageRecipe | None) -> ImageRecipe | None:
    if recipe is None:
        name = source.default_recipe()
        return find_recipe(name) if name else None
    if source.options.config:
        raise UsageError(f"{source.name} decides every step, so the recipe {recipe.name} cannot be used.")
    return named_for_its_steps(recipe)


def preprocess(
    source: Source,
    out: Path,
    *,
    recipe: ImageRecipe | None = None,
    batch_size: int | None = None,
    file_format: Literal["bin", "npy", "ck"] = "bin",
    **choices: Any,
) -> Preprocessed:
    """Make a folder hold a source's batch set.

    Args:
        source: The dataset, from `open_source`.
        out: The set's folder.
        recipe: The steps to a tensor. None takes the source's own, as it does for `batch_size`.
        file_format: Raw batches, NumPy's, or CK's file for each image.
        choices: The other arguments of `plan_set`.
    """
    if file_format == "ck":
        if (recipe := _recipe_for(source, recipe)) is None:
            raise UsageError("--format ck does not go with --config: CK's files need one of its own recipes.")
        recipe = ck_recipe(recipe, batch_size := batch_size or 1)
        _require_not_read([out / name for name in LISTS], source, choices.get("exclude_file"), "-o")
    if file_format == "npy":
        choices["naming"] = "npy"
    plan = plan_set(source, recipe=recipe, batch_size=batch_size, out=out, **choices)
    production = plan.production
    what = (out, plan.settings, plan.records, production.producer, plan.options)
    if file_format == "ck":
        written = write_ck_set(*what, needs=production.needs)
    else:
        written = write_set(
            *what, noun=source.unit, file_name=plan.file_name, run=production.run, needs=production.needs
        )
    return Preprocessed(
        written, source.dataset.ignored, source.noun, production.method, is_placed(plan.records)
    )


def _require_not_read(outputs: Sequence[Path], source: Source, exclude_file: Path | None, flag: str) -> None:
    """Refuse to write over a list that the command reads. `flag` is the option that chooses the outputs."""
    lists = (source.label_file, source.options.labelling.class_map, exclude_file)
    read = {os.path.realpath(path) for path in lists if isinstance(path, Path)}
    for path in outputs:
        if os.path.realpath(path) in read:
            raise UsageError(f"{path} is an input, and would be replaced. Give {flag} another path.")


def preprocess_volo(
    source: Source, out: Path, *, batch_size: int, label_file: Path | None, **choices: Any
) -> tuple[Preprocessed, Path | None]:
    """Write VOLO's set and the label file that Ascend's scorer reads. Give both, or None for the file.

    Args:
        label_file: None takes volo_val_bsN.txt.
        choices: The other arguments of `preprocess`, which takes `source`, `out` and `batch_size` too.
    """
    label_file = label_file or default_label_file(batch_size)
    require_replaceable(label_file)
    _require_not_read([label_file], source, choices.get("exclude_file"), "--label-file")
    result = preprocess(source, out, recipe=BUILT_IN["volo"], batch_size=batch_size, **choices)
    return result, label_file if write_label_file(label_file, result.written) else None
