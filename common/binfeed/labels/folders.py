"""Labels samples by the folders that they are in, and recognises a root whose folders are not classes."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from binfeed.batches.format import Record, Skipped
from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note, warn
from binfeed.core.text import counted, printable, reason_table, shell_word, some_names
from binfeed.labels.classes import Classes, warn_of_torchvision_order, warn_of_unused_first_class
from binfeed.labels.dataset import BAD_ENTRY, Dataset, Fault
from binfeed.labels.imagenet import imagenet_wnids, is_wnid
from binfeed.labels.index import Labels, index_labels
from binfeed.labels.tree import FileTree, natural_key

# The folders that hold images, at any depth, each with its own such folders.
Outline = dict[str, "Outline"]

SPLIT = re.compile(r"(val|valid|validation|eval|evaluation|test|testing|train|training)([\d_.-].*)?", re.I)
_SPLIT_PREFERENCE = ("val", "eva", "tes", "tra")
_WNID_LAST = re.compile(r"(?:^|[\W_])(n[0-9]{8})\.\w+$")


def class_folders(sources: Iterable[str]) -> list[str]:
    """List the outermost folders of these sources, in timm's order."""
    return sorted({source.partition("/")[0] for source in sources if "/" in source}, key=natural_key)


def _outline_of(folders: Iterable[str]) -> Outline:
    """The outline of these POSIX paths, in natural order."""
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


def _refuse_wrapper(tree: FileTree, outline: Outline) -> None:
    root = tree.root
    if (meant := _class_root(root, outline)) != root:
        raise BinfeedError(
            f"The class folders are not directly in {printable(root)}, but deeper. "
            f"Give the folder that holds them: {tree.way_to(meant)}"
        )


def _splits(outline: Outline) -> list[str]:
    """The folders that are splits, the best to evaluate on first. A `train` among vehicles is a class."""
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


def label_by_folders(tree: FileTree, class_map: Classes | str, offset: int = 0) -> Dataset:
    """Label each record by its outermost folder.

    With "auto", WordNet ids get their ImageNet-1k indices. Other folders count from 0, unless there is a map.
    """
    root = tree.root
    outline = _outline_of({image.source.rpartition("/")[0] for image in tree.files})
    if tree.in_shards or not outline:
        return _label_by_file_names(tree, class_map, offset)

    if not (isinstance(class_map, Classes) and all(map(class_map.find, outline))):
        _refuse_splits(tree, outline)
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
        labels = _labels_in_order(tree, outline, strays, empty)
    class_names = classes.shifted_names(offset)
    if negative := [name for name, label in labels.items() if label + offset < 0]:
        raise BinfeedError(
            f"--label-offset {offset} gives {some_names(negative)} a label below 0. Class folders count "
            "from 0 already: leave it out."
        )
    if strays:
        warn(f"Left out {counted(len(strays), tree.noun)} outside the class folders: {some_names(strays)}.")
    if empty:
        warn(f"Left out {counted(len(empty), 'folder')} without {tree.noun}s: {some_names(empty)}.")

    records = [
        Record(source, labels[source.partition("/")[0]] + offset, size, mtime_ns)
        for source, _, size, mtime_ns in tree.files
        if "/" in source
    ]
    ignored = {**tree.ignored, f"stray {tree.noun}": len(strays), "empty folder": len(empty)}
    return Dataset(root, records, class_names, {what: n for what, n in ignored.items() if n}, tree.demo)


def labels_from_folders(
    tree: FileTree, sources: Sequence[str], class_map: Classes | str, offset: int
) -> Labels:
    """Label a list of names alone. Every folder counts, so a class that the list lacks shifts no label."""
    dataset = label_by_folders(tree, class_map, offset)
    if not dataset.class_names:
        return (), [None] * len(sources)
    labels: dict[str, int | Fault | None]
    labels = {tree.folder_of(record.source) or record.source: record.label for record in dataset.records}
    labels |= {source: Fault(kind, reason) for source, kind, reason in dataset.faults}
    unlabelled = Fault(BAD_ENTRY, "has no label, and is in no class folder")
    return dataset.class_names, [labels.get(tree.folder_of(each) or each, unlabelled) for each in sources]


def _label_by_file_names(tree: FileTree, class_map: Classes | str, offset: int) -> Dataset:
    """Label files by the WordNet id that ends each name, as in the Hub's ImageNet, or else not at all."""
    if not all(_WNID_LAST.search(file.source) for file in tree.files):
        note(
            f"{printable(tree.root)} has no class folders, so the set has no labels and gives no accuracy. "
            "--labels FILE takes them from a list."
        )
        return tree.unlabelled()
    note(f"The labels are the WordNet ids that end the files' names, as in {tree.files[0].source}.")
    wnids = [_WNID_LAST.findall(file.source)[0] for file in tree.files]
    class_names, labels = index_labels(tree.root, wnids, [""] * len(wnids), (), class_map, offset)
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
            f"{printable(classes.file)} gives no label to {counted(len(faults), 'folder')} of "
            f"{printable(tree.root)}:\n{reason_table(faults)}\nName each once in it, or move the folder out."
        )
    labels = {name: index for name, [index] in found.items()}
    warn_of_unused_first_class(classes, set(labels.values()))
    firsts = {index: name for name, index in reversed(labels.items())}
    if merged := [f"{firsts[index]} and {name}" for name, index in labels.items() if firsts[index] != name]:
        warn(f"{printable(classes.file)} gives several folders one label: {some_names(merged)}.")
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


def _labels_in_order(
    tree: FileTree, outline: Outline, strays: Sequence[str], empty: Sequence[str]
) -> dict[str, int]:
    """Number the folders from 0. Each shifts the labels after it, so doubt is refused."""
    root = printable(tree.root)
    if strays:
        raise BinfeedError(
            f"{root} has {counted(len(strays), tree.noun)} outside its class folders: {some_names(strays)}. "
            "As a class, that would shift every label. Move each into a class folder, or out of the dataset."
        )
    _refuse_wrapper(tree, outline)
    before_last_class = set(tree.folders[: tree.folders.index(next(reversed(outline)))])
    if shifting := [name for name in empty if name in before_last_class]:
        raise BinfeedError(
            f"{root} has {counted(len(shifting), 'folder')} without {tree.noun}s: {some_names(shifting)}. "
            f"Later labels depend on whether that is a class. Add its {tree.noun}s, or move it "
            "out of the dataset."
        )
    labels = {name: index for index, name in enumerate(outline)}
    _warn_of_surprises(tree.root, outline, labels)
    return labels


def _warn_of_surprises(root: Path, outline: Outline, labels: dict[str, int]) -> None:
    classes = list(labels)
    if len(classes) == 1:
        warn(
            f"There is one class, so every label is 0. If {printable(classes[0])} is not a class, "
            f"give {shell_word(root / classes[0])} instead."
        )
    if all(name.isdecimal() for name in classes) and (
        renumbered := [f"{name} is {label}" for name, label in labels.items() if int(name) != label]
    ):
        warn(f"Labels count the folders from 0, and differ from their names: {some_names(renumbered)}.")
    warn_of_torchvision_order(classes)
    if divided := [name for name, inside in outline.items() if len(inside) > 1]:
        warn(f"Labels come from the outermost folders, and these hold several: {some_names(divided)}.")
