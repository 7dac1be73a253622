"""Turns the labels of a list, which are numbers, WordNet ids or names, into a model's class indices."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from binfeed.batches.class_names import IMAGENET_CLASSES, imagenet_wnids, is_wnid, loose_name
from binfeed.core.doubts import doubt, unsettled
from binfeed.core.errors import BinfeedError
from binfeed.core.names import natural_key, visible
from binfeed.core.progress import note
from binfeed.core.text import counted, printable, some_names
from binfeed.data.labels.classes import BACKGROUND, Classes, Numbering, require_first_class, require_one_order
from binfeed.data.labels.dataset import BAD_ENTRY, MAX_CLASSES, OUT_OF_RANGE, Fault, LabelRange
from binfeed.data.labels.table import THOUSANDS, is_number, whole_number

Labels = tuple[tuple[str, ...], Sequence[int | Fault | None]]
"""The names of the classes, and each entry's label or why it has none."""

_Placed = tuple[str, str]  # a label as it is written, and the outermost folder of its file or ""
_Indexed = tuple[tuple[str, ...], dict[_Placed, int | Fault]]

_NO_LABEL = {"", "na", "n/a", "#n/a", "nan", "null", "<na>", "-", "?", "#ref!", "#value!"}
_WNID = re.compile(r"\bn[0-9]{8}\b", re.IGNORECASE)
_SEVERAL_NUMBERS = re.compile(r"[\[(]?[0-9]+([\s,;|]+[0-9]+)+[\])]?")
_STRAY_MARKS = '.,;:*`" '
_NEARLY_ALL = 0.75  # a sample of fewer classes may well lack class 0 by chance
_FROM_0_OR_1 = "Pass --label-offset -1 if the list counts from 1, or --label-offset 0 if it counts from 0."


def index_labels(
    path: Path,
    labels: Iterable[str],
    sources: Iterable[str],
    folders: Sequence[str],
    numbering: Numbering,
    *,
    own_classes: Sequence[str] = (),
    unchosen: Collection[str] = (),
    is_unicode: bool = True,
) -> Labels:
    """Give a class index to each label of the list `path`. `folders` are the dataset's class folders.

    `own_classes` are the list's names for its numbers. `unchosen` are the labels in rows that --where left
    out, which count as classes, so that a split which lacks one shifts no label. `is_unicode` is the list's.
    """
    if own_classes:
        return by_own_classes(path, list(labels), own_classes, numbering.for_names(own_classes))
    outermost = (source.partition("/")[0] if "/" in source else "" for source in sources)
    shared: dict[_Placed, _Placed] = {}  # a million pairs are a thousand distinct ones
    pairs = [shared.setdefault(pair, pair) for pair in zip(map(_bare_label, labels), outermost, strict=True)]
    given = Counter(pairs)
    texts: Counter[str] = Counter()
    for (text, _), count in given.items():
        texts[text] += count
    faults = unusable_labels(texts)
    usable = [text for text in texts if text not in faults]
    numbers = {text: number for text in usable if (number := whole_number(text)) is not None}
    others = set(map(_bare_label, unchosen)) - texts.keys()
    if len(numbers) < len(usable):
        numbering = numbering.for_names(usable)
    else:  # they may count the folders instead, and then a run renumbers them by name
        numbering = numbering.for_names(
            folders, [(each, numbers[text]) for text, each in given if text in numbers]
        )
    known = numbering.class_map if isinstance(numbering.class_map, Classes) else Classes(tuple(folders))
    numbers_are_names = all(known.find(text) for text in usable) and (
        bool(known.origin) or len(numbers) < len(usable)
    )
    if numbers_are_names or 2 * sum(texts[text] for text in numbers) < sum(texts[text] for text in usable):
        if not (numbers_are_names or known.origin):
            cause = "is a number, where the other labels are names; --class-map FILE can list it as a class"
            faults |= {text: Fault(BAD_ENTRY, f"{text} {cause}") for text in numbers}
        names = [text for text in usable if text not in faults]
        names += sorted(text for text in others if not (is_number(text) or _why_unusable(text, False)))
        classes = _classes_of(path, names, folders, numbering.class_map, is_unicode)
        class_names, indices = _by_name(path, given, classes, numbering.offset)
    else:
        cause = "is not a number, as the other labels are"
        faults |= {text: Fault(BAD_ENTRY, f"{text} {cause}") for text in usable if text not in numbers}
        numbered = {pair: numbers[pair[0]] for pair in given if pair[0] in numbers}
        in_any_row = {number for text in (*numbers, *others) if (number := whole_number(text)) is not None}
        class_names, indices = _by_number(path, numbered, in_any_row, folders, numbering)
    outcomes = {pair: faults.get(pair[0]) or indices[pair] for pair in given}
    return class_names, [outcomes[pair] for pair in pairs]


def by_own_classes(
    path: Path, labels: Sequence[str], own: Sequence[str], numbering: Numbering
) -> tuple[tuple[str, ...], list[int | Fault]]:
    """Keep the numbers of a list that names its classes, unless a class map or WordNet ids reorder them."""
    class_map, offset = numbering.class_map, numbering.offset
    if isinstance(class_map, Classes):
        classes = class_map
    else:
        classes = Classes(imagenet_wnids() if class_map == "auto" and all(map(is_wnid, own)) else tuple(own))
    names, found = classes.shifted_names(offset), [classes.find(name) for name in own]
    # ImageNet has two cranes, and each list of its names spells a few in its own way.
    agree = [number in indices for number, indices in enumerate(found) if indices]
    same_order = all(agree) and 2 * len(agree) > len(own) == len(classes.names)

    def outcome(text: str) -> int | Fault:
        if (number := whole_number(text)) is None:
            return Fault(BAD_ENTRY, _why_unusable(text, True) or f"{text} is not a number")
        if isinstance(fault := LabelRange(len(own)).check(number), Fault):
            return fault
        index = _one_class(path, own[number], [number] if same_order else found[number], classes)
        return index if isinstance(index, Fault) else LabelRange(len(names)).check(index, offset)

    outcomes = {text: outcome(text) for text in set(labels)}
    return names, [outcomes[text] for text in labels]


def _one_class(path: Path, name: str, found: Sequence[int], classes: Classes) -> int | Fault:
    """Give the one index that was `found` for a name, or else the fault."""
    if len(found) == 1:
        return found[0]
    if found:
        where = classes.origin or printable(path)
        return Fault(BAD_ENTRY, f"{name} fits the classes {some_names(found)} of {where}")
    where = classes.origin or "the class folders; --class-map FILE lists others"
    if not classes.origin and classes.names == imagenet_wnids():
        where = "ImageNet-1k; --class-map folders numbers other ids from 0"
    return Fault(OUT_OF_RANGE, f"{name} is not a class of {where}")


def unusable_labels(texts: Collection[str]) -> dict[str, Fault]:
    """Find which of a list's distinct labels can be neither a class's number nor its name."""
    has_integers = any(map(str.isdecimal, texts))
    return {text: Fault(BAD_ENTRY, cause) for text in texts if (cause := _why_unusable(text, has_integers))}


def _bare_label(label: str) -> str:
    """Remove invisible characters, and reduce `n01440764 85 1 499 272 n01440764 ...` to its WordNet id."""
    label = visible(label)
    if len(label) < 9 or not _WNID.match(label):
        return label
    return " ".join(dict.fromkeys(_WNID.findall(label.lower())))


def _why_unusable(text: str, has_integers: bool) -> str | None:
    if text.lower() in _NO_LABEL:
        return f"has no label{f', only {text}' if text else ''}"
    if has_integers and THOUSANDS.fullmatch(text):
        return f"{text} may be {text[:-4]} or {text[:-4]}000; write it without a separator"
    if whole_number(text) is not None:
        return None
    if text.startswith(('["', '{"', "[{")):
        return "is a list or an object, where one label belongs"
    if _SEVERAL_NUMBERS.fullmatch(text) or len(_WNID.findall(text)) > 1:
        return f"{text} reads as several labels; give one, without a thousands separator"
    if "\n" in text or "\t" in text:
        return "has a line break or a tab in its label"
    return f"{text} is not a whole number" if is_number(text) else None


def _classes_of(
    path: Path, names: Sequence[str], folders: Sequence[str], class_map: Classes | str, is_unicode: bool
) -> Classes:
    """Choose the order of named classes: the class map's, ImageNet's, the folders', or sorted."""
    if isinstance(class_map, Classes):
        return class_map
    if class_map == "auto" and any(map(is_wnid, names)):
        return Classes(imagenet_wnids())
    if class_map == "auto" and any(map(is_wnid, folders)):
        raise BinfeedError(
            f"{printable(path)} gives names ({some_names(names)}) to files in WordNet-id folders. Pass "
            "--class-map with a file such as synset_words.txt, which ties the two, or leave --labels out."
        )
    classes = Classes(tuple(folders))
    if 2 * sum(bool(classes.find(name)) for name in names) <= len(names):
        classes = sorted_classes(path, names, is_unicode)
    if class_map == "auto":
        require_one_order(classes.names)
    return classes


def sorted_classes(path: Path, names: Sequence[str], is_unicode: bool) -> Classes:
    """Number the names that `path` gives by sorting them, and say so."""
    if not is_unicode and (guessed := [name for name in names if not name.isascii()]):
        unsettled(
            f"{printable(path)} is not Unicode, so the names of its classes, and their order, are not "
            f"sure: {some_names(guessed)}. Save it as UTF-8, or give the order as --class-map FILE."
        )
    names = list({unicodedata.normalize("NFC", name): name for name in names}.values())
    _require_one_spelling(path, names)
    classes = Classes(tuple(sorted(names, key=natural_key)))
    note(
        f"The {counted(len(names), 'class', 'classes')} that {printable(path)} names are numbered from 0 "
        f"in sorted order: {some_names(classes.names)}. --class-map FILE gives the model's own order."
    )
    return classes


def _require_one_spelling(path: Path, names: Sequence[str]) -> None:
    """Refuse names that differ only as `cat`, `Cat` and `cat.` do. `C` and `C++` are two classes."""
    firsts: dict[str, str] = {}
    twins = []
    for name in names:
        first = firsts.setdefault(loose_name(name).strip(_STRAY_MARKS) or name, name)
        if first != name:
            twins.append(f"{first} and {name}")
    if twins:
        raise BinfeedError(
            f"{printable(path)} spells classes in several ways: {some_names(twins)}. Use one spelling, "
            "or list the classes in a file for --class-map."
        )


def _by_name(path: Path, given: Collection[_Placed], classes: Classes, offset: int) -> _Indexed:
    names = classes.shifted_names(offset)

    def outcome(text: str, folder: str) -> int | Fault:
        found = classes.find(text)
        by_folder = classes.find(folder) if folder else []
        if len(found) > 1 and len(by_folder) == 1 and by_folder[0] in found:
            found = by_folder
        if isinstance(index := _one_class(path, text, found, classes), Fault):
            return index
        if is_wnid(folder) and by_folder not in ([], found):
            return Fault(BAD_ENTRY, f"{text} contradicts its folder; move the file, or correct the label")
        return LabelRange(len(names)).check(index, offset)

    outcomes = {pair: outcome(*pair) for pair in given}
    require_first_class(classes, {n - offset for n in outcomes.values() if isinstance(n, int)})
    elsewhere = [
        f"{text} in {folder}/"
        for (text, folder), label in outcomes.items()
        if isinstance(label, int) and folder and classes.find(folder) not in ([], [label - offset])
    ]
    if elsewhere:
        doubt(
            "contradicted-folders",
            f"The list's labels are followed, and differ from the class folders: {some_names(elsewhere)}.",
            f"Move those files or correct {printable(path)}",
        )
    return names, outcomes


def _by_number(
    path: Path,
    numbers: Mapping[_Placed, int],
    in_any_row: set[int],
    folders: Sequence[str],
    numbering: Numbering,
) -> _Indexed:
    """Check numeric labels against the class map and the class folders, and add the offset.

    A negative offset corrects a list that counts from 1, so the class names stay where they are. A positive
    one makes room for a background class, so the names move with the labels. `in_any_row` are the numbers
    of the whole list, whichever rows --where chose.
    """
    class_map, offset = numbering.class_map, numbering.offset
    classes = class_map if isinstance(class_map, Classes) else None
    if class_map == "auto" and folders and all(map(is_wnid, folders)):
        classes = Classes(imagenet_wnids())
    guide = classes or Classes(tuple(folders))
    expected = {pair: found[0] for pair in numbers if pair[1] and len(found := guide.find(pair[1])) == 1}
    gaps = {numbers[pair] - index for pair, index in expected.items()}
    is_unsure = numbering.given_offset is None and 0 not in in_any_row and gaps != {0}
    if guide.first_id and offset >= 0 and 0 not in in_any_row and gaps != {0}:
        if gaps == {1} or len(guide.names) in in_any_row or offset:
            note(
                f"The labels in {printable(path)} count from 1, as the class map does, and are lowered by 1."
            )
            numbers, gaps = {pair: number - 1 for pair, number in numbers.items()}, {gap - 1 for gap in gaps}
        elif is_unsure:
            unsettled(f"{guide.origin} counts from 1, and {printable(path)} has no label 0. {_FROM_0_OR_1}")
        is_unsure = False
    moved = min(offset, 0) if guide.has_background else max(offset, 0)
    if numbering.given_offset == 0 and gaps == {1} and not guide.origin:
        moved = 1  # the numbers are confirmed, so a class comes before the folders'
    expected_gap = moved - offset
    if classes and gaps in ({expected_gap - 1}, {expected_gap + 1}):
        [gap] = gaps
        unsettled(
            f"The labels in {printable(path)} count from {gap}: each is its class folder's index {gap:+}. "
            f"Pass --label-offset {-gap}. Only if the model was trained on these very numbers, pass "
            "--class-map folders --label-offset 0 instead."
        )
        return (), dict(numbers)
    highest = max(in_any_row, default=0)
    runs_from_1 = 1 in in_any_row and highest > 1 and len(in_any_row) >= _NEARLY_ALL * highest
    if is_unsure and not guide.has_background and (runs_from_1 or gaps == {1}):
        span = f"from {min(in_any_row):,} to {highest:,}"
        unsettled(f"The labels in {printable(path)} run {span}, with no 0. {_FROM_0_OR_1}")
    if classes is None and not (
        gaps == {expected_gap} and len(expected) == len(numbers) and len(folders) > 1
    ):
        unnamed = {pair: LabelRange().check(number, offset) for pair, number in numbers.items()}
        return _numbered_classes(set(numbers.values()), offset), unnamed
    names = guide.shifted_names(moved)
    outcomes = {pair: LabelRange(len(names)).check(number, offset) for pair, number in numbers.items()}
    for pair, index in expected.items():
        if isinstance(outcomes[pair], int) and numbers[pair] - index != expected_gap:
            way_out = "if the model was trained on the list's numbers, pass --class-map folders"
            cause = f"contradicts its folder, which is class {index + expected_gap}"
            outcomes[pair] = Fault(BAD_ENTRY, f"label {pair[0]} {cause}; {way_out}")
    return names, outcomes


def _numbered_classes(numbers: Collection[int], offset: int) -> tuple[str, ...]:
    """Name the classes by their numbers if the offset adds a background class, so that bench sees it.

    Labels that leave gaps are a sample of more classes, and models with a background class are ImageNet's.
    """
    count = max((number + 1 for number in numbers if number < MAX_CLASSES), default=0)
    if offset <= 0 or count <= 0:
        return ()
    if len(numbers) < count or count + offset == IMAGENET_CLASSES:
        count = max(count, IMAGENET_CLASSES)
    return (BACKGROUND,) * offset + tuple(map(str, range(count)))
