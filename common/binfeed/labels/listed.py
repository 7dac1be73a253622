"""Labels the files that a list names, in the list's order."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from binfeed.batches.format import Record
from binfeed.core.progress import warn
from binfeed.core.text import counted, printable, some_names
from binfeed.labels.classes import Classes
from binfeed.labels.dataset import BAD_ENTRY, MISSING, Dataset, Fault, RecordCollector, stat_record
from binfeed.labels.folders import class_folders, labels_from_folders
from binfeed.labels.index import index_labels
from binfeed.labels.match import SourceMatcher
from binfeed.labels.read import read_entries
from binfeed.labels.text import read_lines
from binfeed.labels.tree import IMAGE_SUFFIXES, FileTree


def label_by_list(tree: FileTree, path: Path, class_map: Classes | str, offset: int) -> Dataset:
    """Label the tree's records from the list `path`.

    Faults of single entries are in the result. Those of the whole file are raised.
    """
    known = {image.source: image for image in tree.files}
    matcher = SourceMatcher(tree.root, known)
    entries = read_entries(path, read_lines(path, not_comments=matcher.hash_names), matcher, IMAGE_SUFFIXES)
    sources, files = _find_files(entries.names, matcher, known)
    del matcher  # its indices are as large as the list
    if entries.labels is None:
        class_names, labels = labels_from_folders(tree, sources, class_map, offset)
    else:
        class_names, labels = index_labels(
            path, entries.labels, sources, class_folders(known), class_map, offset
        )

    listed = RecordCollector()
    for line, source, file, label in zip(entries.lines, sources, files, labels, strict=True):
        listed.add(line, source, file, label, malformed=entries.faults.get(line))
    unlisted = [source for source in known if source not in listed]
    ignored = Counter(tree.ignored)
    ignored["other file"] -= len(listed.records) + len(unlisted) - len(known)
    if unlisted:
        ignored[f"unlisted {tree.noun}"] = len(unlisted)
        warn(
            f"Left out {counted(len(unlisted), tree.noun)} that {printable(path)} does not name: "
            f"{some_names(unlisted)}."
        )
    return Dataset(tree.root, listed.records, class_names, dict(+ignored), tree.demo, listed.faults)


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
    file = stat_record(matcher.root / source, source)
    if isinstance(file, Fault) and file.kind == MISSING:
        namesakes = matcher.namesakes(source)
        return Fault(MISSING, f"missing{f', though there is {namesakes[0]}' if len(namesakes) == 1 else ''}")
    if source.startswith(("/", "../")):
        return Fault(BAD_ENTRY, f"lies outside {matcher.root}; give a folder that holds every file")
    return file
