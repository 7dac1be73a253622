"""Turns the labels of a list, which are numbers, WordNet ids or names, into a model's class indices."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.core.errors import BinfeedError
from binfeed.core.progress import note, warn
from binfeed.core.text import counted, printable, some_names
from binfeed.labels.classes import (
    BACKGROUND,
    MAX_CLASSES,
    Classes,
    warn_of_torchvision_order,
    warn_of_unused_first_class,
)
from binfeed.labels.imagenet import imagenet_wnids, is_wnid
from binfeed.labels.match import folded
from binfeed.labels.table import is_number, whole_number
from binfeed.labels.tree import natural_key

Given = tuple[str, str]
"""A label as it is written, and the outermost folder of its file, or "" for none."""

Fault = tuple[str, str]

_NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "?", "#ref!", "#value!"}
_WNID = re.compile(r"\bn[0-9]{8}\b", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(r"[\[(]?[0-9]+([\s,;|]+[0-9]+)+[\])]?")
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2}[.,]000")
_IMAGENET_CLASSES = 1000


@dataclass(frozen=True)
class ListLabels:
    """Each distinct `Given` is either an index or a fault: a kind and a cause."""

    class_names: tuple[str, ...]
    outcomes: Mapping[Given, int | Fault]


def class_of(label: str) -> str:
    """`n01440764 85 1 499 272 n01440764 ...`, a WordNet id with boxes or words, is that id."""
    if len(label) < 9 or not _WNID.match(label):
        return label
    return " ".join(dict.fromkeys(_WNID.findall(label.lower())))


def index_labels(
    path: Path, given: Counter[Given], folders: Sequence[str], class_map: Classes | str, offset: int
) -> ListLabels:
    """`folders` are the outermost folders that hold images, in order."""
    texts: Counter[str] = Counter()
    for (text, _), count in given.items():
        texts[text] += count
    faults = {text: ("bad-entry", cause) for text in texts if (cause := _unusable(text, texts))}
    usable = [text for text in texts if text not in faults]
    numbers = {text: number for text in usable if (number := whole_number(text)) is not None}
    known = class_map if isinstance(class_map, Classes) else Classes(tuple(folders))
    numbers_are_names = all(known.find(text) for text in usable) and (
        known.file is not None or len(numbers) < len(usable)
    )
    if numbers_are_names or 2 * sum(texts[text] for text in numbers) < sum(texts[text] for text in usable):
        if not numbers_are_names and known.file is None:
            cause = "is a number, where the other labels are names; --class-map FILE can list it as a class"
            faults |= {text: ("bad-entry", f"{text} {cause}") for text in numbers}
        names = [text for text in usable if text not in faults]
        result = _by_name(path, given, _classes_of(path, names, folders, class_map), offset)
    else:
        cause = "is not a number, as the other labels are"
        faults |= {text: ("bad-entry", f"{text} {cause}") for text in usable if text not in numbers}
        numbered = {pair: numbers[pair[0]] for pair in given if pair[0] in numbers}
        result = _by_number(path, numbered, folders, class_map, offset)
    return ListLabels(
        result.class_names, {pair: faults.get(pair[0]) or result.outcomes[pair] for pair in given}
    )


def _unusable(text: str, others: Collection[str]) -> str | None:
    if text.lower() in _NO_LABEL:
        return f"has no label{f', only {text}' if text else ''}"
    if _THOUSANDS.fullmatch(text) and any(map(str.isdecimal, others)):
        return f"{text} may be {text[:-4]} or {text[:-4]}000; write it without a separator"
    if whole_number(text) is not None:
        return None
    if _SEVERAL_NUMBERS.fullmatch(text) or len(_WNID.findall(text)) > 1:
        return f"{text} reads as several labels; give one, without a thousands separator"
    return f"{text} is not a whole number" if is_number(text) else None


def _classes_of(
    path: Path, names: Sequence[str], folders: Sequence[str], class_map: Classes | str
) -> Classes:
    if isinstance(class_map, Classes):
        return class_map
    if class_map == "auto" and any(map(is_wnid, names)):
        return Classes(imagenet_wnids())
    if class_map == "auto" and any(map(is_wnid, folders)):
        raise BinfeedError(
            f"{printable(path)} gives names ({some_names(names)}) to images in WordNet-id folders. Pass "
            "--class-map with a file such as synset_words.txt, which ties the two, or leave --labels out."
        )
    classes = Classes(tuple(folders))
    if 2 * sum(bool(classes.find(name)) for name in names) <= len(names):
        spellings = {folded(name): name for name in reversed(names)}
        if len(spellings) < len(names):
            twins = [
                f"{spellings[folded(name)]} and {name}" for name in names if spellings[folded(name)] != name
            ]
            raise BinfeedError(
                f"{printable(path)} spells classes in several ways: {some_names(twins)}. Use one spelling, "
                "or list the classes in a file for --class-map."
            )
        classes = Classes(tuple(sorted(names, key=natural_key)))
        note(
            f"The {counted(len(names), 'class', 'classes')} that {printable(path)} names are numbered from 0 "
            f"in sorted order: {some_names(classes.names)}. --class-map FILE gives the model's own order."
        )
    warn_of_torchvision_order(classes.names)
    return classes


def _by_name(path: Path, given: Collection[Given], classes: Classes, offset: int) -> ListLabels:
    names = classes.shifted_names(offset)
    where = printable(classes.file) if classes.file else "the class folders"
    if classes.file is None and classes.names == imagenet_wnids():
        where = "ImageNet-1k; --class-map folders numbers other ids from 0"

    def outcome(text: str, folder: str) -> int | Fault:
        found = classes.find(text)
        by_folder = classes.find(folder) if folder else []
        if len(found) > 1 and len(by_folder) == 1 and by_folder[0] in found:
            found = by_folder
        if not found:
            return "label-out-of-range", f"{text} is not a class of {where}"
        if len(found) > 1:
            return (
                "bad-entry",
                f"{text} fits the classes {some_names(found)} of {printable(classes.file or path)}",
            )
        if is_wnid(folder) and by_folder not in ([], found):
            return "bad-entry", f"{text} contradicts its folder; move the file, or correct the label"
        return _in_range(found[0], offset, len(names))

    outcomes = {pair: outcome(*pair) for pair in given}
    warn_of_unused_first_class(classes, {n - offset for n in outcomes.values() if isinstance(n, int)})
    elsewhere = [
        f"{text} in {folder}/"
        for (text, folder), label in outcomes.items()
        if isinstance(label, int) and folder and classes.find(folder) not in ([], [label - offset])
    ]
    if elsewhere:
        warn(f"{printable(path)} is followed where it differs from the folders: {some_names(elsewhere)}.")
    return ListLabels(names, outcomes)


def _by_number(
    path: Path, numbers: Mapping[Given, int], folders: Sequence[str], class_map: Classes | str, offset: int
) -> ListLabels:
    """A negative offset brings the list down to its classes. A positive one moves the classes too."""
    classes = class_map if isinstance(class_map, Classes) else None
    if class_map == "auto" and folders and all(map(is_wnid, folders)):
        classes = Classes(imagenet_wnids())
    guide = classes or Classes(tuple(folders))
    expected = {pair: found[0] for pair in numbers if pair[1] and len(found := guide.find(pair[1])) == 1}
    gaps = {numbers[pair] - index for pair, index in expected.items()}
    distinct = set(numbers.values())
    if guide.first_id and offset >= 0 and 0 not in distinct and gaps != {0}:
        note(f"The labels in {printable(path)} count from 1, as the class map does, and are lowered by 1.")
        lowered = {pair: number - 1 for pair, number in numbers.items()}
        return _by_number(path, lowered, folders, replace(guide, first_id=0), offset)
    moved = min(offset, 0) if guide.has_background else max(offset, 0)
    wanted_gap = moved - offset
    counts_from_1 = len(distinct) > 1 and distinct == set(range(1, len(distinct) + 1)) and not offset
    if len(gaps) == 1 and gaps != {wanted_gap}:
        [gap] = gaps
        if (classes and abs(gap - wanted_gap) == 1) or (class_map == "auto" and gap == 1 and counts_from_1):
            raise BinfeedError(
                f"The labels in {printable(path)} count from {gap}: each is its class folder's index "
                f"{gap:+}. Pass --label-offset {-gap}, or --class-map folders to use them unchecked."
            )
    if counts_from_1 and not guide.has_background and gaps != {0}:
        warn(
            f"The labels in {printable(path)} run from 1 to {len(distinct):,}, and a model's classes count "
            "from 0. If the list counts from 1, pass --label-offset -1."
        )
    if classes is None and not (gaps == {wanted_gap} and len(expected) == len(numbers) and len(folders) > 1):
        unnamed = {pair: _in_range(number, offset, MAX_CLASSES) for pair, number in numbers.items()}
        return ListLabels(_numbered_classes(distinct, offset), unnamed)
    names = guide.shifted_names(moved)
    outcomes = {pair: _in_range(number, offset, len(names)) for pair, number in numbers.items()}
    for pair, index in expected.items():
        if isinstance(outcomes[pair], int) and numbers[pair] - index != wanted_gap:
            cause = f"contradicts its folder, which is class {index + wanted_gap}"
            outcomes[pair] = "bad-entry", f"label {pair[0]} {cause}; --class-map folders trusts the list"
    return ListLabels(names, outcomes)


def _numbered_classes(numbers: Collection[int], offset: int) -> tuple[str, ...]:
    """Classes without names need no list, unless it must show bench that a background class is allowed for.

    Labels that leave gaps are a sample of more classes, and the models with such a class are ImageNet's.
    """
    count = max((number + 1 for number in numbers if number < MAX_CLASSES), default=0)
    if offset <= 0 or count <= 0:
        return ()
    if len(numbers) < count or count + offset == _IMAGENET_CLASSES:
        count = max(count, _IMAGENET_CLASSES)
    return (BACKGROUND,) * offset + tuple(map(str, range(count)))


def _in_range(number: int, offset: int, count: int) -> int | Fault:
    if 0 <= number + offset < count:
        return number + offset
    shifted = f" ({number} with --label-offset {offset})" if offset else ""
    hint = "; if the list counts from 1, pass --label-offset -1" if number == count and not offset else ""
    return "label-out-of-range", f"label {number + offset}{shifted} is outside 0 to {count - 1:,}{hint}"
