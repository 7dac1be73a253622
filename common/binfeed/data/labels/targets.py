"""Gives pictures their masks or target pictures: from a folder, by name, or from a list of pairs."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from binfeed.core.errors import MISSING, BinfeedError, BrokenSampleError, UsageError, describe_os_error
from binfeed.core.flags import flag_words
from binfeed.core.progress import note
from binfeed.core.sample import TargetFile
from binfeed.core.target_files import checksum_of, is_photo, open_target
from binfeed.core.text import byte_size, printable, some_names
from binfeed.data.labels.columns import Entries
from binfeed.data.labels.dataset import BAD_ENTRY, Fault
from binfeed.data.labels.listing import CITYSCAPES, Labelling
from binfeed.data.labels.masks import MaskNumbering
from binfeed.data.labels.pairing import ENDING, in_split, name_of, pair_named, require_pairs
from binfeed.data.labels.tree import IMAGE_SUFFIXES, FileTree, walk_files

_LARGEST_FILE = 1_000_000_000
_FILES_LOOKED_AT = 9
_IMAGE_SETS = "../ImageSets/Segmentation"


class Paired(NamedTuple):
    """One entry. `place` says where it is written, and `name` is its picture's."""

    place: int | str
    name: str
    has_picture: bool
    target: TargetFile | Fault


class Targets(NamedTuple):
    """The entries, the classes' names, and the tree without the targets' own files."""

    entries: Sequence[Paired]
    class_names: tuple[str, ...]
    tree: FileTree


def names_splits(folder: Path) -> bool:
    """Whether lists say which of the masks are in each split, as in VOC."""
    return os.path.isdir(folder / _IMAGE_SETS)


def from_folder(tree: FileTree, labelling: Labelling, split: str | None) -> Targets:
    """Pair each picture with the file of its name in --labels. Either may have an ENDING."""
    folder = labelling.labels
    assert folder is not None
    labelling.refuse_columns(f"{printable(folder)} is a folder")
    sources = [file.source for file in walk_files(folder, IMAGE_SUFFIXES).files]
    tree = _without(tree, [folder / source for source in sources])
    if tree.archive:  # which may hold the folder that was unpacked
        tree = replace(tree, files=[each for each in tree.files if folder.name not in each.source.split("/")])
    if not tree.files:
        raise BinfeedError(
            f"Every picture in {printable(tree.root)} lies in --labels. Give --labels only the folder of "
            "masks or targets, or a list with a picture and its own on each line."
        )
    if of_cityscapes := [each for each in sources if name_of(each).endswith("_labelIds")]:
        sources = of_cityscapes  # and not the colours and instances beside them
        if labelling.class_map == "auto":
            note("The masks hold Cityscapes' ids, which become its 19 classes.")
            labelling = replace(labelling, class_map=CITYSCAPES)
    for name_of_file in (name_of, lambda path: ENDING.sub("", name_of(path))):
        names = list(map(name_of_file, sources))
        if twins := [name for name, count in Counter(names).items() if count > 1]:
            raise BinfeedError(f"{printable(folder)} has several files named {some_names(twins)}. Keep one.")
        files = {name: folder / each for name, each in zip(names, sources, strict=True)}
        pairs = pair_named(tree, folder, files, name_of_file)
        if any(source and file for _, source, file in pairs):
            break
    require_pairs(folder, tree, pairs, ", or a list with a picture and its mask or target on each line")
    if names_splits(folder):
        pairs = in_split(folder / _IMAGE_SETS, pairs, split)
    entries = []
    for name, source, file in pairs:
        target: TargetFile | Fault = Fault(MISSING, "has no file of this name")
        if file:
            target = _listed(file.relative_to(folder).as_posix(), file)
        entries.append(Paired(printable(file or folder), source or name, source is not None, target))
    return _numbered(entries, tree, labelling)


def from_list(tree: FileTree, labelling: Labelling, listed: Entries) -> Targets:
    """Find each line's target beside the list, or else under the dataset's folder."""
    assert labelling.labels is not None
    entries = []
    for line, picture, cell in zip(listed.lines, listed.names, listed.labels or (), strict=True):
        name = cell.replace("\\", "/")
        places = [Path(base, name.lstrip("/")) for base in (labelling.labels.parent, tree.root)]
        path = next(filter(os.path.isfile, [Path(name), *places] if name[:1] == "/" else places), None)
        target = _listed(name, path) if path else Fault(MISSING, f"there is no {printable(name) or 'target'}")
        if path == places[1] and name == picture.replace("\\", "/"):
            target = Fault(BAD_ENTRY, "is its own target; write the target's folder too")
        entries.append(Paired(line, picture, True, listed.faults.get(line, target)))
    files = [each.target.path for each in entries if isinstance(each.target, TargetFile)]
    return _numbered(entries, _without(tree, files, but=listed.names), labelling)


def _without(tree: FileTree, files: Sequence[Path], but: Sequence[str] = ()) -> FileTree:
    root = os.path.realpath(tree.root)
    folders = {each: os.path.realpath(each) for each in {file.parent for file in files}}
    theirs = {os.path.relpath(os.path.join(folders[file.parent], file.name), root) for file in files}
    theirs = (theirs | {os.path.relpath(file, tree.root) for file in files}) - set(but)  # through a link
    return replace(tree, files=[file for file in tree.files if file.source not in theirs])


def _listed(name: str, path: Path) -> TargetFile | Fault:
    try:
        if path.stat().st_size > _LARGEST_FILE:
            return Fault("too-large", f"{printable(name)} is over the limit of {byte_size(_LARGEST_FILE)}")
        return TargetFile(name, checksum_of(path.read_bytes()), path.absolute())
    except OSError as error:
        return Fault(BAD_ENTRY, f"{printable(name)} cannot be read: {describe_os_error(error)}")


def _numbered(entries: list[Paired], tree: FileTree, labelling: Labelling) -> Targets:
    """Make the targets masks, unless the task or their many colours show them to be pictures."""
    files = [each.target for each in entries if isinstance(each.target, TargetFile)]
    if labelling.task == "image" or (labelling.task != "segmentation" and _are_photos(files)):
        if flags := flag_words(
            replace(labelling, labels=None, file_column=None, label_column=None, where=())
        ):
            raise UsageError(f"{flags[0]} is for masks, and the labels are pictures. Leave it out.")
        return Targets(entries, (), tree)
    numbering = MaskNumbering.of(labelling)
    masks = [
        each._replace(target=numbering.mask(each.target)) if isinstance(each.target, TargetFile) else each
        for each in entries
    ]
    return Targets(masks, numbering.names, tree)


def _are_photos(files: Sequence[TargetFile]) -> bool:
    votes = []
    for file in files[:: max(1, len(files) // _FILES_LOOKED_AT)]:
        with suppress(BrokenSampleError):
            votes.append(is_photo(open_target(file)))
    return 2 * sum(votes) > len(votes)
