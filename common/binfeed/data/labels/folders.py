"""Labels samples by the folders that they are in, and recognises a root whose folders are not classes."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import NoReturn

from binfeed.batches.class_names import imagenet_wnids, is_wnid
from binfeed.batches.format import Record, Skipped
from binfeed.core.doubts import doubt, left_out, unsettled
from binfeed.core.errors import BinfeedError
from binfeed.core.names import natural_key, visible
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, reason_table, some_names
from binfeed.data.labels.classes import Classes, Numbering, require_first_class, require_one_order
from binfeed.data.labels.dataset import BAD_ENTRY, Dataset, Fault
from binfeed.data.labels.index import Labels, index_labels
from binfeed.data.labels.tree import FileTree

# The folders that hold images, at any depth, each with its own such folders.
Outline = dict[str, "Outline"]

SPLIT = re.compile(r"(val|valid|validation|eval|evaluation|test|testing|train|training)([\d_.-].*)?", re.I)
_SPLIT_PREFERENCE = ("val", "eva", "tes", "tra")
_WNID_LAST = re.compile(r"(?:^|[\W_])(n[0-9]{8})\.\w+$")
_GIVE_THE_ORDER = (
    "Pass --class-map FILE with each of the model's classes on a line, or --class-map folders to number "
    "the folders that hold samples from 0."
)


def class_folders(sources: Iterable[str]) -> list[str]:
    """List the outermost folders of these sources, in timm's order."""
    return sorted({source.partition("/")[0] for source in sources if "/" in source}, key=natural_key)


def _outline_of(folders: Iterable[str]) -> Outline:
    """Build the outline of these POSIX paths, in natural order."""
    outline: Outline = {}
    for folder in sorted(filter(None, folders), key=lambda path: [*map(natural_key, path.split("/"))]):
        level = outline
        for name in folder.split("/"):
            level = level.setdefault(name, {})
    return outline


def _refuse_splits(tree: FileTree, outline: Outline) -> None:
    root = tree.root
    if splits := _splits(outline):
        raise BinfeedError(
            f"{printable(root)} holds splits, not classes: {some_names(splits)}. "
            f"Give one split, such as {tree.way_to(_class_root(root, outline))}"
        )


def require_one_split(sources: Iterable[str], class_names: Sequence[str]) -> None:
    """Doubt samples in the folders of several splits, at any depth. A `test_tube` among many is a class."""
    paths = {source.rpartition("/")[0] for source in sources}
    for level in zip_longest(*(path.split("/") for path in paths)):
        folders = sorted(set(filter(None, level)))
        splits = [name for name in folders if SPLIT.fullmatch(name) and name not in class_names]
        if len(set(map(split_rank, splits))) > 1 and 2 * len(splits) >= len(folders):
            finding = f"The samples are of several splits: {some_names(splits)}."
            doubt("mixed-splits", finding, "Give a list of one split as --labels")


def _refuse_wrapper(tree: FileTree, outline: Outline) -> None:
    root = tree.root
    if (meant := _class_root(root, outline)) != root:
        raise BinfeedError(
            f"The class folders are not directly in {printable(root)}, but deeper. "
            f"Give the folder that holds them: {tree.way_to(meant)}"
        )


def _splits(outline: Outline) -> list[str]:
    """List the folders that are splits, the best to evaluate on first. A `train` among cars is a class."""
    matches = {name: match for name in outline if (match := SPLIT.fullmatch(name))}
    plain = [name for name, match in matches.items() if not match[2] or match[2].isdigit()]
    kinds = {name[:3].lower() for name in matches}
    hold_classes = any(_holds_classes(outline[name]) for name in matches)
    fill_the_root = len(matches) == len(outline) and (len(kinds) > 1 or len(plain) == len(outline) == 1)
    outweigh_the_rest = len({name[:3].lower() for name in plain}) > 1 and 2 * len(plain) >= len(outline)
    if not (hold_classes or fill_the_root or outweigh_the_rest):
        return []
    return sorted(matches, key=split_rank)


def split_rank(name: str) -> int:
    """Rank a split by how well it serves to evaluate a model. Test labels are often withheld."""
    kind = name[:3].lower()
    return _SPLIT_PREFERENCE.index(kind) if kind in _SPLIT_PREFERENCE else len(_SPLIT_PREFERENCE)


def _holds_classes(outline: Outline) -> bool:
    """Whether the outline branches or reaches a WordNet id. One folder, as in `cat/images/`, is no class."""
    while len(outline) == 1 and not any(map(is_wnid, outline)):
        [outline] = outline.values()
    return bool(outline)


def _class_root(root: Path, outline: Outline) -> Path:
    while not any(map(is_wnid, outline)):
        wrappers = (
            _splits(outline)
            or [name for name, inside in outline.items() if any(map(is_wnid, inside))]
            or (list(outline) if len(outline) == 1 and _holds_classes(outline) else [])
        )
        if not wrappers:
            break
        root, outline = root / wrappers[0], outline[wrappers[0]]
    return root


def label_by_folders(tree: FileTree, numbering: Numbering) -> Dataset:
    """Label each record by its outermost folder.

    The order is the class map's, the model's own, ImageNet-1k's for WordNet ids, or else timm's.
    """
    root = tree.root
    outline = _outline_of({image.source.rpartition("/")[0] for image in tree.files})
    if tree.in_shards or not outline:
        return _label_by_file_names(tree, numbering)

    # Only the user's own map can say that `train` is a class here. CIFAR-100's models have one too.
    if not (isinstance(given := numbering.class_map, Classes) and all(map(given.find, outline))):
        _refuse_splits(tree, outline)
    numbering = numbering.for_names(outline)
    class_map, offset = numbering.class_map, numbering.offset
    strays = [image.source for image in tree.files if "/" not in image.source]
    empty = [name for name in tree.folders if name not in outline]
    if isinstance(class_map, Classes):
        classes = class_map
        labels = _mapped_labels(tree, outline, classes)
    elif class_map == "auto" and any(map(is_wnid, outline)):
        classes = Classes(imagenet_wnids())
        labels = _imagenet_labels(root, list(outline))
    else:
        classes = Classes(tuple(outline))
        labels = {name: index for index, name in enumerate(outline)}
        if numbering.is_auto and strays:
            _refuse_strays(tree, strays)
        _refuse_wrapper(tree, outline)
        if numbering.is_auto and len(outline) == 1 and classes.names != ("0",):
            note(
                f"{printable(root)} has only the folder {some_names(classes.names)}, so the set has no "
                "labels and gives no accuracy. If that is a class, --class-map gives it its number."
            )
            return tree.unlabelled()
        if numbering.is_auto:
            _require_sure_order(tree, outline, empty, offset)
    class_names = classes.shifted_names(offset)
    if negative := [name for name, label in labels.items() if label + offset < 0]:
        raise BinfeedError(
            f"--label-offset {offset} gives {some_names(negative)} a label below 0. Class folders count "
            "from 0 already: leave it out."
        )
    if strays:
        left_out(
            f"Left out {counted(len(strays), tree.noun)} outside the class folders: {some_names(strays)}."
        )
    if empty:
        left_out(f"Left out {counted(len(empty), 'folder')} without {tree.noun}s: {some_names(empty)}.")

    records = [
        Record(source, labels[source.partition("/")[0]] + offset, size, mtime_ns)
        for source, _, size, mtime_ns in tree.files
        if "/" in source
    ]
    ignored = {**tree.ignored, f"stray {tree.noun}": len(strays), "empty folder": len(empty)}
    return Dataset(root, records, class_names, {what: n for what, n in ignored.items() if n}, tree.demo)


def labels_from_folders(tree: FileTree, sources: Sequence[str], numbering: Numbering) -> Labels:
    """Label a list of names alone. Every folder counts, so a class that the list lacks shifts no label."""
    dataset = label_by_folders(tree, numbering)
    if not dataset.class_names:
        return (), [None] * len(sources)
    labels: dict[str, int | Fault | None]
    labels = {
        tree.folder_of(record.source) or record.source: record.class_label for record in dataset.records
    }
    labels |= {source: Fault(kind, reason) for source, kind, reason in dataset.faults}
    unlabelled = Fault(BAD_ENTRY, "has no label, and is in no class folder")
    return dataset.class_names, [labels.get(tree.folder_of(each) or each, unlabelled) for each in sources]


def _label_by_file_names(tree: FileTree, numbering: Numbering) -> Dataset:
    """Label files by the WordNet id that ends each name, as in the Hub's ImageNet, or else not at all."""
    if not all(_WNID_LAST.search(file.source) for file in tree.files):
        note(
            f"{printable(tree.root)} has no class folders, so the set has no labels and gives no accuracy. "
            "--labels FILE takes them from a list."
        )
        return tree.unlabelled()
    note(f"The labels are the WordNet ids that end the files' names, as in {tree.files[0].source}.")
    wnids = [_WNID_LAST.findall(file.source)[0] for file in tree.files]
    class_names, labels = index_labels(tree.root, wnids, [""] * len(wnids), (), numbering)
    pairs = list(zip(tree.files, labels, strict=True))
    records = [file._replace(label=label) if isinstance(label, int) else file for file, label in pairs]
    faults = [Skipped(file.source, *label) for file, label in pairs if isinstance(label, Fault)]
    return Dataset(tree.root, records, class_names, tree.ignored, tree.demo, faults)


def _mapped_labels(tree: FileTree, outline: Outline, classes: Classes) -> dict[str, int]:
    found = {name: classes.find(name) for name in outline}
    if not any(found.values()):
        _refuse_wrapper(tree, outline)
    faults = [
        (name, f"fits the classes {some_names(indices)}" if indices else "is not in it")
        for name, indices in found.items()
        if len(indices) != 1
    ]
    if faults:
        raise BinfeedError(
            f"{classes.origin} gives no label to {counted(len(faults), 'folder')} of "
            f"{printable(tree.root)}:\n{reason_table(faults)}\nName each once in it, or move the folder out."
        )
    labels = {name: index for name, [index] in found.items()}
    require_first_class(classes, set(labels.values()))
    firsts = {index: name for name, index in reversed(labels.items())}
    if merged := [f"{firsts[index]} and {name}" for name, index in labels.items() if firsts[index] != name]:
        note(f"{classes.origin} gives several folders one label: {some_names(merged)}.")
    return labels


def _imagenet_labels(root: Path, classes: Sequence[str]) -> dict[str, int]:
    indices = {wnid: index for index, wnid in enumerate(imagenet_wnids())}
    if others := [name for name in classes if name.lower() not in indices]:
        raise BinfeedError(
            f"{printable(root)} has folders named by WordNet id, but these are not classes of ImageNet-1k: "
            f"{some_names(others)}. Move them out, or pass --class-map folders to number the folders from 0."
        )
    labels = {name: indices[name.lower()] for name in classes}
    if list(labels.values()) != list(range(len(classes))):
        note(
            f"The folders are WordNet ids, so the labels are their ImageNet-1k indices "
            f"({some_names(list(labels.values()))}). --class-map folders numbers them from 0 instead."
        )
    return labels


def _refuse_strays(tree: FileTree, strays: Sequence[str]) -> NoReturn:
    raise BinfeedError(
        f"{printable(tree.root)} has {counted(len(strays), tree.noun)} outside its class folders: "
        f"{some_names(strays)}. As a class, that would shift every label. Move each into a class folder or "
        "out of the dataset, or pass --class-map folders to leave them out."
    )


def _require_sure_order(tree: FileTree, outline: Outline, empty: Sequence[str], offset: int) -> None:
    """Doubt numbering the folders from 0, where the model's training may have numbered them otherwise."""
    root, names = printable(tree.root), list(outline)
    before_last_class = set(tree.folders[: tree.folders.index(names[-1])])
    are_numbers = all(name.isdecimal() for name in names)
    renumbered = [
        f"{name} would be {label}"
        for label, name in enumerate(names, offset)
        if are_numbers and int(name) != label
    ]
    if shifting := [name for name in empty if name in before_last_class]:
        unsettled(
            f"{root} has {counted(len(shifting), 'folder')} without {tree.noun}s: {some_names(shifting)}. "
            f"Later labels depend on whether that is a class. {_GIVE_THE_ORDER}"
        )
    elif renumbered:
        unsettled(
            f"The folders of {root} are numbers, but not their labels: {some_names(renumbered)}. "
            f"{_GIVE_THE_ORDER}"
        )
    elif divided := [name for name, inside in outline.items() if len(inside) > 1]:
        unsettled(
            f"The classes of {root} are its outermost folders, and timm would take the folders inside "
            f"{some_names(divided)}. {_GIVE_THE_ORDER}"
        )
    elif alike := [name for name, count in Counter(map(visible, names)).items() if count > 1]:
        unsettled(
            f"{root} has folders that differ only in invisible characters: {some_names(alike)}. Join them "
            "if they are one class, or else pass --class-map folders."
        )
    elif not are_numbers:  # otherwise the names state the labels
        require_one_order(names)
