"""The images that a label file names, in its order."""

import stat
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from binfeed.batches.format import Record, Skipped
from binfeed.core.progress import warn
from binfeed.core.text import counted, printable, some_names
from binfeed.labels.classes import Classes
from binfeed.labels.dataset import MISSING, Dataset
from binfeed.labels.folders import label_by_folders
from binfeed.labels.index import Fault, Given, class_of, index_labels
from binfeed.labels.match import SourceMatcher
from binfeed.labels.read import Entries, read_entries
from binfeed.labels.tree import IMAGE_SUFFIXES, ImageTree, natural_key


def label_by_list(tree: ImageTree, path: Path, class_map: Classes | str, offset: int) -> Dataset:
    """Faults of single entries are in the result. Those of the whole file are raised."""
    files = {image.source: image for image in tree.images}
    matcher = SourceMatcher(tree.root, files)
    entries = read_entries(path, tree.root, matcher, IMAGE_SUFFIXES)
    sources, unfound = _find_files(tree.root, entries, matcher, files)
    del matcher  # its indices are as large as the list
    if entries.labels is None:
        class_names, labels = _folder_labels(tree, sources, class_map, offset)
    else:
        outermost = (source.partition("/")[0] if "/" in source else "" for source in sources)
        shared: dict[Given, Given] = {}  # a million pairs are a thousand distinct ones
        pairs = zip(map(class_of, entries.labels), outermost, strict=True)
        given = [shared.setdefault(pair, pair) for pair in pairs]
        folders = {image.source.partition("/")[0] for image in tree.images if "/" in image.source}
        indexed = index_labels(path, Counter(given), sorted(folders, key=natural_key), class_map, offset)
        class_names, labels = indexed.class_names, [indexed.outcomes[pair] for pair in given]

    records, faults = [], []
    first_lines: dict[str, int] = {}
    for line, source, label in zip(entries.lines, sources, labels, strict=True):
        first = first_lines.setdefault(source, line)
        fault = entries.faults.get(line) or (label if isinstance(label, tuple) else None)
        if line in unfound:
            fault = entries.faults.get(line) or unfound[line]
        elif first == line:
            source, _, size, mtime_ns = files[source]
            records.append(
                Record(source, None if fault or isinstance(label, tuple) else label, size, mtime_ns)
            )
        else:
            fault = "listed-twice", f"listed before, at line {first:,}"
        if fault:
            faults.append(Skipped(source, fault[0], f"line {line:,}: {fault[1]}"))

    ignored = Counter(tree.ignored)
    ignored["other file"] -= len(files) - len(tree.images)
    if unlisted := [image.source for image in tree.images if image.source not in first_lines]:
        ignored["unlisted image"] = len(unlisted)
        warn(
            f"Left out {counted(len(unlisted), 'image')} that {printable(path)} does not name: "
            f"{some_names(unlisted)}."
        )
    return Dataset(tree.root, records, class_names, dict(+ignored), tree.demo, faults)


def _find_files(
    root: Path, entries: Entries, matcher: SourceMatcher, files: dict[str, Record]
) -> tuple[list[str], dict[int, Fault]]:
    """Each entry's source, and by line the faults of those without a file. Adds files of other suffixes."""
    sources, unfound = [], {}
    for line, name in zip(entries.lines, entries.names, strict=True):
        found = matcher.matches(name)
        source = found[0] if len(found) == 1 else matcher.source_for(name)
        sources.append(source)
        if len(found) > 1:
            unfound[line] = "bad-entry", f"fits several files: {some_names(found)}; give its whole path"
        elif not found and (fault := _add_file(root, source, matcher, files)):
            unfound[line] = fault
    return sources, unfound


def _add_file(root: Path, source: str, matcher: SourceMatcher, files: dict[str, Record]) -> Fault | None:
    if not source:
        return "bad-entry", "has no file name"
    try:
        status = (root / source).stat()
    except (OSError, ValueError):
        namesakes = matcher.namesakes(source)
        return MISSING, f"missing{f', though there is {namesakes[0]}' if len(namesakes) == 1 else ''}"
    if source.startswith(("/", "../")):
        return "bad-entry", f"lies outside {root}; give a folder that holds every file"
    if not stat.S_ISREG(status.st_mode):
        return "bad-entry", "is not a file"
    files[source] = Record(source, None, status.st_size, status.st_mtime_ns)
    return None


def _folder_labels(
    tree: ImageTree, sources: Sequence[str], class_map: Classes | str, offset: int
) -> tuple[tuple[str, ...], list[int | Fault | None]]:
    """For a list of names alone. Every folder counts, so a class that the list lacks shifts no label."""
    dataset = label_by_folders(tree, class_map, offset)
    if not dataset.class_names:
        return (), [None] * len(sources)
    labels = {record.source.partition("/")[0]: record.label for record in dataset.records}
    unlabelled = "bad-entry", "has no label, and is in no class folder"
    return dataset.class_names, [labels.get(source.partition("/")[0], unlabelled) for source in sources]
