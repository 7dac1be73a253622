"""CK's layout: a batch set with a file for each image, and the lists that CK reads beside them."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from binfeed.batches.existing import Lines
from binfeed.batches.format import Record, Settings
from binfeed.batches.options import WriteOptions, Written
from binfeed.batches.plan import Plan
from binfeed.batches.producer import Producer
from binfeed.batches.writer import write_set
from binfeed.core.errors import UsageError
from binfeed.core.execution.cluster.node_requirements import NO_REQUIREMENTS, NodeRequirements
from binfeed.core.progress import note
from binfeed.core.text import printable
from binfeed.recipes.recipe import ImageRecipe

IMAGE_LIST = "image_list.txt"
TRUTH = "val.txt"
CLASS_NAMES = "synset_words.txt"
LISTS = (IMAGE_LIST, TRUTH, CLASS_NAMES)
SUFFIXES = {"uint8": ".rgb8", "float32": ".rgbf32"}
ORIGINAL_SUFFIX = ".JPEG"  # what CK looks an image up by in val.txt, whatever its source was

_LONGEST_STEM_BYTES = 240  # a result file adds .rgbf32.txt
_NUMBERED_STEM_CHARACTERS = 50
_UNSAFE = re.compile(r"""^[.#]|[\s/\\"'\x00-\x1f\ufeff\ud800-\udfff]""")


def as_file_name(source: str) -> str:
    """Write a sample's path as one file name, without the white space at which CK splits val.txt."""
    return _UNSAFE.sub("_", source)


def ck_recipe(recipe: ImageRecipe, batch_size: int) -> ImageRecipe:
    if batch_size != 1:
        raise UsageError("CK's layout has a file for each image. Give --batch-size to bench-ck instead.")
    if recipe.dtype not in SUFFIXES:
        raise UsageError(f"CK's layout has no {recipe.dtype} files. Use --dtype uint8 or float32.")
    if recipe.channel_order != "rgb":
        raise UsageError("CK's files are RGB. Set ML_MODEL_COLOUR_CHANNELS_BGR=YES for bench-ck instead.")
    return replace(recipe, layout="nhwc")


def write_ck_set(
    folder: Path,
    settings: Settings,
    records: Sequence[Record],
    producer: Producer,
    options: WriteOptions,
    *,
    needs: NodeRequirements = NO_REQUIREMENTS,
) -> Written:
    stems, suffix = _stems([record.source for record in records]), SUFFIXES[settings.dtype]

    def file_name(_index: int, rows: Sequence[Record]) -> str:
        return stems[rows[0].source] + suffix

    def listings(plan: Plan) -> Lines:
        lines = {}
        if all(record.class_label is not None for record in plan.records):
            lines[TRUTH] = [f"{stems[each.source]}{ORIGINAL_SUFFIX} {each.label}" for each in plan.records]
            if settings.class_names:
                lines[CLASS_NAMES] = [printable(name).strip() or "unused" for name in settings.class_names]
        return lines | {IMAGE_LIST: [file.name for file in plan.contents.files]}

    # CK's order, so that its first 500 images are ours too.
    ordered = sorted(records, key=lambda record: stems[record.source] + suffix)
    return write_set(
        folder, settings, ordered, producer, options, file_name=file_name, listings=listings, needs=needs
    )


def _stems(sources: Sequence[str]) -> dict[str, str]:
    """Name each source: by its own name where that tells all apart, else with its folders, else numbered."""
    sources = list(dict.fromkeys(sources))
    paths = [os.path.splitext(source)[0] for source in sources]
    own = [as_file_name(os.path.basename(path)) for path in paths]
    if _are_usable(own):
        return dict(zip(sources, own, strict=True))
    stems = list(map(as_file_name, paths))
    if not _are_usable(stems):
        digits = len(str(len(sources)))
        stems = [f"{index:0{digits}}_{stem[:_NUMBERED_STEM_CHARACTERS]}" for index, stem in enumerate(own)]
    note(f"The images' own names repeat or are too long, so {sources[0]} becomes {stems[0]}, and so on.")
    return dict(zip(sources, stems, strict=True))


def _are_usable(stems: Sequence[str]) -> bool:
    """Whether the stems are short enough and distinct, on a file system that ignores case too."""
    distinct = len({stem.casefold() for stem in stems}) == len(stems)
    return distinct and all(0 < len(stem.encode()) <= _LONGEST_STEM_BYTES for stem in stems)
