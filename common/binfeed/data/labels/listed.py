"""The one way from files to labelled samples. A list gives its own order."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from binfeed.batches.format import Record
from binfeed.core.doubts import left_out
from binfeed.core.errors import MISSING
from binfeed.core.sample import Target
from binfeed.core.text import counted, some_names
from binfeed.data.labels import targets
from binfeed.data.labels.boxes.annotations import NO_PICTURE, Annotations
from binfeed.data.labels.boxes.formats import read_boxes, reader_for
from binfeed.data.labels.boxes.nearby import point_to_boxes
from binfeed.data.labels.classes import Numbering
from binfeed.data.labels.columns import Entries, names_pictures
from binfeed.data.labels.dataset import BAD_ENTRY, Dataset, Fault, RecordCollector, stat_record
from binfeed.data.labels.folders import (
    class_folders,
    label_by_folders,
    labels_from_folders,
    require_one_split,
)
from binfeed.data.labels.index import index_labels
from binfeed.data.labels.listing import Labelling
from binfeed.data.labels.mask_doubts import doubt_masks
from binfeed.data.labels.match import SourceMatcher
from binfeed.data.labels.read import read_entries
from binfeed.data.labels.text import NumberedLines, read_list_text
from binfeed.data.labels.tree import IMAGE_SUFFIXES, FileTree


def label_files(
    tree: FileTree, labelling: Labelling, own: Entries | None = None, split: str | None = None
) -> Dataset:
    """Label the tree's files by --labels, else by the `own` entries that came with them, else by folders.

    Faults of single entries are in the result. Those of a whole list are raised. `split` is --split, for
    labels that name their splits.
    """
    if labelling.labels and (read := reader_for(labelling.labels)):
        return _with_boxes(tree, labelling, read_boxes(read, tree, labelling, split))
    if labelling.labels and os.path.isdir(labelling.labels):
        return _with_targets(labelling, targets.from_folder(tree, labelling, split))
    if labelling.labels is None and own is None:
        numbering = Numbering.of(labelling)
        labelling.refuse_columns()
        if numbering.is_auto:
            doubt_masks(tree)
        point_to_boxes(tree, may_be_classes=not numbering.is_auto)
        dataset = label_by_folders(tree, numbering)
        if dataset.class_names and not tree.in_shards:
            require_one_split((record.source for record in dataset.records), dataset.class_names)
        return dataset
    path, known = labelling.labels or tree.root, {image.source: image for image in tree.files}
    matcher = SourceMatcher(tree.root, known)
    entries = own or _read_list(path, matcher, labelling)
    if labelling.labels and entries.labels and names_pictures(entries.labels):
        return _with_targets(labelling, targets.from_list(tree, labelling, entries))
    numbering = Numbering.of(labelling)
    sources, files = _find_files(entries.names, matcher, known)
    del matcher  # its indices are as large as the list
    if entries.labels is None:
        class_names, labels = labels_from_folders(tree, sources, numbering)
    else:
        class_names, labels = index_labels(
            path,
            entries.labels,
            [""] * len(sources) if tree.in_shards else sources,
            () if tree.in_shards else class_folders(known),
            numbering,
            own_classes=entries.own_classes,
            unchosen=entries.unchosen,
            is_unicode=entries.is_unicode,
        )
        if not (tree.in_shards or labelling.where):
            require_one_split(sources, class_names)

    listed = RecordCollector(entries.unit)
    for line, source, file, label in zip(entries.lines, sources, files, labels, strict=True):
        listed.add(line, source, file, label, malformed=entries.faults.get(line))
    return _dataset_of(tree, labelling, listed, class_names)


def _with_boxes(tree: FileTree, labelling: Labelling, found: Annotations) -> Dataset:
    entries = [(place, name, objects is not NO_PICTURE, objects) for place, name, objects in found.entries]
    return replace(_in_tree_order(tree, labelling, entries, found.class_names), class_ids=found.class_ids)


def _with_targets(labelling: Labelling, found: targets.Targets) -> Dataset:
    return _in_tree_order(found.tree, labelling, found.entries, found.class_names)


def _in_tree_order(
    tree: FileTree,
    labelling: Labelling,
    entries: Sequence[tuple[int | str, str, bool, Target | Fault]],
    class_names: tuple[str, ...],
) -> Dataset:
    """Label the pictures, which keep the order in which packed ones are read fastest.

    Args:
        entries: Where each is written, its picture's name, whether that may exist, and its label.
    """
    known = {image.source: image for image in tree.files}
    sources, files = _find_files((name for _, name, _, _ in entries), SourceMatcher(tree.root, known), known)
    listed = RecordCollector()
    for (place, _, has_picture, label), source, file in zip(entries, sources, files, strict=True):
        listed.add(place, source, file if has_picture else NO_PICTURE, label)
    places = {source: place for place, source in enumerate(known)}
    listed.records.sort(key=lambda record: places.get(record.source, len(places)))
    if not tree.in_shards:
        require_one_split((record.source for record in listed.records), ())
    return _dataset_of(tree, labelling, listed, class_names)


def _dataset_of(
    tree: FileTree, labelling: Labelling, listed: RecordCollector, class_names: tuple[str, ...]
) -> Dataset:
    """Give the listed samples, and account for the tree's other files."""
    unlisted = [file.source for file in tree.files if file.source not in listed]
    ignored = Counter(tree.ignored)
    ignored["other file"] -= len(listed.records) + len(unlisted) - len(tree.files)
    ignored[f"{'unchosen' if labelling.where else 'unlisted'} {tree.noun}"] += len(unlisted)
    if labelling.labels or not labelling.where:  # otherwise they are the rows that --where left out
        leave_out_unlisted(unlisted, tree.noun, labelling)
    return Dataset(tree.root, listed.records, class_names, dict(+ignored), tree.demo, listed.faults)


def leave_out_unlisted(sources: Sequence[str], noun: str, labelling: Labelling) -> None:
    """Record the dataset's files that its list does not name, if there are any."""
    if sources:
        cause = "the chosen rows do not name" if labelling.where else "the list does not name"
        left_out(f"Left out {counted(len(sources), noun)} that {cause}: {some_names(sources)}.")


def _read_list(path: Path, matcher: SourceMatcher, labelling: Labelling) -> Entries:
    text, is_unicode = read_list_text(path)
    lines = NumberedLines(path, text, not_comments=matcher.hash_names)
    return replace(read_entries(path, lines, matcher, IMAGE_SUFFIXES, labelling), is_unicode=is_unicode)


def _find_files(
    names: Iterable[str], matcher: SourceMatcher, known: dict[str, Record]
) -> tuple[list[str], list[Record | Fault]]:
    """Find each name's source, and its record or why it has none."""
    sources = []
    files: list[Record | Fault] = []
    for name in names:
        found = matcher.matches(name)
        sources.append(source := found[0] if len(found) == 1 else matcher.source_for(name))
        if len(found) > 1:
            files.append(Fault(BAD_ENTRY, f"fits several files: {some_names(found)}; give its whole path"))
        else:
            files.append(known[source] if found else _unwalked_file(source, matcher))
    return sources, files


def _unwalked_file(source: str, matcher: SourceMatcher) -> Record | Fault:
    """Look on the disk for a listed file that the walk passed over, such as one with another suffix."""
    if not source:
        return Fault(BAD_ENTRY, "has no file name")
    file = stat_record(os.path.join(matcher.root, source), source)
    if isinstance(file, Fault) and file.kind == MISSING:
        namesakes = matcher.namesakes(source)
        return Fault(MISSING, f"missing{f', though there is {namesakes[0]}' if len(namesakes) == 1 else ''}")
    if source.startswith(("/", "../")):
        return Fault(BAD_ENTRY, f"lies outside {matcher.root}; give a folder that holds every file")
    return file
