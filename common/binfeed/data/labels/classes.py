"""A model's classes in order, and the --class-map file that lists them: text, JSON or timm's pickle."""

import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from binfeed.batches.class_names import ClassNames, is_wnid
from binfeed.core.doubts import doubt, unsettled
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.names import visible
from binfeed.core.progress import note
from binfeed.core.text import printable, reason_table, some_names
from binfeed.core.unpickling import UnreadablePickleError, load_plain_data
from binfeed.data.labels.dataset import MAX_CLASSES
from binfeed.data.labels.listing import BINARY, CITYSCAPES, Labelling
from binfeed.data.labels.table import (
    DELIMITERS,
    Row,
    is_number,
    split_rows,
    title_key,
    unquoted,
    whole_number,
)
from binfeed.data.labels.text import Line, NumberedLines, read_text

BACKGROUND = "background"

_BACKGROUND_NAMES = {BACKGROUND, "dummy", "unused", ""}
_UNSURE_MAP = "unsure-class-map"
_NUMBER_THE_LINES = "give each class its number, as in 0,cat"
_TITLE = re.compile(r"((class|label|category|synset)(e?s)?)?(name|id|index|idx)?s?|wnids?|categories|words")
_WNID_FIRST = re.compile(r"""["']?(n[0-9]{8})["']?(?:[\s,;:|]+(.*))?""", re.IGNORECASE)
_NUMBER_FIRST = re.compile(r"\{?\s*([0-9]+)[:.)]?\s+(.+?),?\}?")
_NUMBER_LAST = re.compile(r"(.+?):?\s+([0-9]+)")
_MOST_TITLE_LINES = 5


@dataclass(frozen=True)
class Classes(ClassNames):
    """Those of a class map or a model, which `origin` names in words.

    `first_id` is what it calls class 0. `by_line` says that only the order of lines numbers them.
    """

    origin: str = ""
    first_id: int = 0
    by_line: bool = False

    @property
    def has_background(self) -> bool:
        return bool(self.origin) and title_key(self.names[0]) in _BACKGROUND_NAMES

    def shifted_names(self, offset: int) -> tuple[str, ...]:
        """Give the names after --label-offset. bench tells by their number that it must not shift again."""
        if offset > 0 and self.has_background:
            raise BinfeedError(
                f"{self.origin} begins with a background class, so --label-offset {offset} would "
                "shift the labels twice. Leave it out."
            )
        return (BACKGROUND,) * offset + self.names[max(-offset, 0) :]


@dataclass(frozen=True)
class Numbering:
    """What a `Labelling` says of the classes' numbers. `class_map` is "auto", "folders" or what was read."""

    class_map: Classes | str
    given_offset: int | None
    model_classes: Sequence[str]

    @classmethod
    def of(cls, labelling: Labelling) -> "Numbering":
        given = labelling.class_map
        if given in (CITYSCAPES, BINARY) or labelling.ignore_index is not None:
            flag = f"--class-map {given}" if labelling.ignore_index is None else "--ignore-index"
            raise UsageError(f"{flag} is for masks. Give their folder as --labels, or leave it out.")
        class_map = str(given) if given in ("auto", "folders") else read_class_map(Path(given))
        return cls(class_map, labelling.label_offset, labelling.model_classes)

    @property
    def offset(self) -> int:
        return self.given_offset or 0

    @property
    def is_auto(self) -> bool:
        return self.class_map == "auto"

    def for_names(self, names: Collection[str], numbered: Iterable[tuple[str, int]] = ()) -> "Numbering":
        """Take the model's own classes as the class map, if each of a dataset's `names` is one of its own.

        `numbered` are names with the numbers that a list gives them, which must then be the model's.
        """
        if not (self.is_auto and self.model_classes and names):
            return self
        aliases = {index: _spellings([name]) for index, name in enumerate(self.model_classes)}
        classes = Classes(tuple(self.model_classes), aliases, "the model's list of classes")
        if len({found[0] for name in names if len(found := classes.find(name)) == 1}) < len(names):
            return self
        if any(classes.find(name) != [number] for name, number in numbered):
            return self
        note("The labels follow the model's own order of classes.")
        return replace(self, class_map=classes)


def require_one_order(names: Sequence[str]) -> None:
    """Doubt names in timm's order, unless torchvision sorts them alike or the dataset has that order."""
    if len(names) == 101 and (names[0], names[-1]) == ("ApplyEyeMakeup", "YoYo"):
        return  # UCF101, whose own classInd.txt has Hammering before HammerThrow, as timm would
    for label, (in_timm, in_torchvision) in enumerate(zip(names, sorted(names), strict=True)):
        if in_timm != in_torchvision:
            unsettled(
                f"The order of the classes is not sure: {label} is {printable(in_timm)} to timm, and "
                f"{printable(in_torchvision)} to torchvision. Pass --class-map folders for timm's order, or "
                "--class-map FILE with a class a line, in the model's order."
            )
            return


def require_first_class(classes: Classes, used: Collection[int]) -> None:
    """Doubt a class map of which only the first lines are unused, as a title above the names would be."""
    first = min(used, default=0)
    if (
        classes.by_line
        and first
        and len(used) == len(classes.names) - first > 1
        and not classes.has_background
    ):
        doubt(
            _UNSURE_MAP,
            f"The class map begins with {some_names(classes.names[:first])}, and no sample is in that class. "
            "A title there would shift every label.",
            f"Remove it from {classes.origin} if it is a title, or else {_NUMBER_THE_LINES}",
        )


class _Class(NamedTuple):
    where: str
    number: int
    names: Sequence[str]


def read_class_names(path: Path) -> list[str]:
    """Read a file in which every line up to the last name is a class, whatever it holds, as CK does."""
    text = read_text(path).rstrip()
    if not text:
        _refuse(path, "is empty")
    return [visible(line) for line in text.split("\n")]


def read_class_map(path: Path) -> Classes:
    """Read a class map: a name a line, a table of numbers and names, JSON, or timm's pickle."""
    if not path.exists():
        raise BinfeedError(f"{printable(path)} does not exist. --class-map takes auto, folders or a file.")
    if path.suffix.lower() == ".pkl":
        return _from_data(path, _unpickled(path))
    text = read_text(path)
    if path.suffix.lower() == ".json" or re.match(r'\s*[{\[]\s*"', text):
        try:
            return _from_data(
                path, json.loads(text, object_pairs_hook=lambda pairs: _no_repeats(path, pairs))
            )
        except (ValueError, RecursionError) as error:
            _refuse(path, f"is not valid JSON: {error}")
    text = "\n".join(map(visible, text.split("\n")))
    lines = [(number, line) for number, line in NumberedLines(path, text) if line.strip(DELIMITERS + " ")]
    if len(lines) == 1 and (names := _names_in_a_row(lines[0])):
        return _from_data(path, names)
    if numbered := _numbered(path, lines):
        return _classes(path, numbered, may_count_from_1=True)
    return replace(_classes(path, _in_order(path, lines, text), may_count_from_1=False), by_line=True)


def _names_in_a_row(line: Line) -> list[str]:
    """Split a file of one line, such as `cat,dog` or `['cat', 'dog']`, into its classes."""
    row = [(line[0], line[1].strip().strip("[]"))]
    names = max((cells for mark in DELIMITERS for _, cells in split_rows(row, mark)), key=len, default=[])
    is_one_entry = len(names) == 2 and sum(whole_number(name) is not None for name in names) == 1
    return names if len(names) > 1 and not is_one_entry else []


def _numbered(path: Path, lines: Sequence[Line]) -> list[_Class]:
    """Read `cat,0` or `1 Archery`, if the lines have that form."""
    for delimiter in DELIMITERS:
        if found := _with_number_column(list(split_rows(lines, delimiter))):
            return found
    for pattern in (_NUMBER_FIRST, _NUMBER_LAST):
        matches = ((number, line, pattern.fullmatch(line.strip())) for number, line in lines)
        rows = [(n, [*map(unquoted, match.groups())] if match else [line]) for n, line, match in matches]
        found = _with_number_column(rows)
        if found and is_wnid(found[0].names[0]):
            return found
        # Beside a space, a number may be part of the name: `Boeing 737`, `5 cents`, `stage 2`.
        numbers, names = [entry.number for entry in found], {entry.names[0] for entry in found}
        if len(names) < 2 or min(numbers) not in (0, 1):
            continue
        gapless = list(range(min(numbers), min(numbers) + len(numbers)))
        if numbers == gapless and len(found) == len(lines):  # the same order either way, so both names fit
            pairs = zip(found, lines, strict=True)
            return [entry._replace(names=[*entry.names, line.strip()]) for entry, (_, line) in pairs]
        if sorted(numbers) == gapless:
            return found
        if len(names) == len(found):
            doubt(
                _UNSURE_MAP,
                "The numbers in the class map have gaps, so they may be part of the names, as in 5 cents. "
                "They are read as class indices.",
                f"Put each name of {printable(path)} in quotes, or a comma between number and name",
            )
            return found
    return []


def _with_number_column(rows: Sequence[Row]) -> list[_Class]:
    """Read a table by the column that numbers the classes. Most rows must have a number there."""
    candidates: list[list[_Class]] = []
    for column in range(max((len(cells) for _, cells in rows), default=0)):
        found: list[_Class] = []
        for line, cells in rows:
            number = whole_number(cells[column]) if column < len(cells) else None
            names = [cell for cell in cells if cell and whole_number(cell) is None]
            if found or (names and number is not None):
                found.append(_Class(f"line {line:,}", -1 if number is None or not names else number, names))
        good = sum(entry.number >= 0 for entry in found)
        if 2 * good > len(found) >= len(rows) - _MOST_TITLE_LINES and good >= min(2, len(rows)):
            candidates.append(found)
    if len(candidates) > 1 and [e.number for e in candidates[0]] == list(range(len(candidates[0]))):
        return candidates[1] if max(e.number for e in candidates[1]) <= len(candidates[1]) else candidates[0]
    return candidates[0] if candidates else []


def _in_order(path: Path, lines: Sequence[Line], whole_text: str) -> list[_Class]:
    """Read a name a line, as timm reads it, or a WordNet id and its words."""
    texts = [(number, unquoted(line.strip(DELIMITERS + " "))) for number, line in lines]
    with_id = [bool(_WNID_FIRST.fullmatch(text)) for _, text in texts]
    by_id = 2 * sum(with_id) >= len(texts) > 0
    above = texts[: with_id.index(True) if by_id else _MOST_TITLE_LINES]
    titles = [
        index
        for index, (_, text) in enumerate(above, 1)
        if (by_id and title_key(text) not in ("background", "dummy")) or (index == 1 and _is_title(text))
    ]
    if titles and (texts := texts[titles[-1] :]):
        note(f"The classes of {printable(path)} begin at line {texts[0][0]:,}, below a header.")
    if texts and not by_id:
        _require_no_gaps(path, whole_text.split("\n"), [number for number, _ in texts])
    return [_Class(f"line {number:,}", index, [text]) for index, (number, text) in enumerate(texts)]


def _require_no_gaps(path: Path, all_lines: Sequence[str], class_lines: Sequence[int]) -> None:
    """Doubt a line that timm counts as a class and binfeed does not, unless it is clearly a heading."""
    has_heading = any(re.search(r"\w", line) for line in all_lines[: class_lines[0] - 1])
    passed_over = set(range(class_lines[0] if has_heading else 1, class_lines[-1])) - set(class_lines)
    if gaps := sorted(number for number in passed_over if not all_lines[number - 1].startswith("# ")):
        doubt(
            _UNSURE_MAP,
            f"Line {gaps[0]:,} of the class map is not read as a class. timm counts it, which shifts the "
            "later labels.",
            f"Remove it from {printable(path)}, or {_NUMBER_THE_LINES}",
        )


def _is_title(text: str) -> bool:
    return len(key := title_key(text)) > 1 and _TITLE.fullmatch(key) is not None


def _from_data(path: Path, data: object) -> Classes:
    """Read a list of names, {name: index}, {index: name}, or {index: [WordNet id, name]}."""
    if isinstance(data, dict) and isinstance(data.get("id2label"), dict):  # transformers' config.json
        data = data["id2label"]
    if isinstance(data, dict):
        indices = {str(name): whole_number(str(index)) for name, index in data.items()}
        by_name = all(type(index) is int for index in data.values()) or not any(map(is_number, indices))
        if by_name and None not in indices.values():
            entries = [_Class(f"key {name}", index or 0, [name]) for name, index in indices.items()]
            return _classes(path, entries, may_count_from_1=False, may_share=True)
    if isinstance(data, dict) and all(map(is_wnid, map(str, data))):
        data = [[wnid, str(words)] for wnid, words in data.items()]
    if not isinstance(data, dict | list):
        _refuse(path, "holds neither a list nor a mapping")
    entries = []
    for key, value in data.items() if isinstance(data, dict) else enumerate(data):
        names = value if isinstance(value, list) else [value]
        number = whole_number(str(key))
        usable = names and all(isinstance(name, str) for name in names)
        entries.append(_Class(f"key {key}", number if usable and number is not None else -1, names))
    return _classes(path, entries, may_count_from_1=True)


def _classes(
    path: Path, entries: Sequence[_Class], *, may_count_from_1: bool, may_share: bool = False
) -> Classes:
    if not entries:
        _refuse(path, "names no classes")
    names: dict[int, list[str]] = {}
    faults = []
    for where, number, given in entries:
        if not 0 <= number < MAX_CLASSES:
            faults.append((where, f"needs a name, and a number from 0 to {MAX_CLASSES - 1:,}"))
        elif number in names and not may_share:
            faults.append((where, f"{number} is {names[number][0]} already"))
        else:
            names.setdefault(number, []).extend(_spellings(given))
    if faults:
        raise BinfeedError(f"{printable(path)} is no class map:\n{reason_table(faults)}\nCorrect it.")
    first_id = 1 if may_count_from_1 and min(names) == 1 and max(names) == len(names) else 0
    if first_id:
        note(f"{printable(path)} counts from 1, so its class 1 gets the label 0.")
    aliases = {number - first_id: spellings for number, spellings in names.items()}
    ordered = tuple(aliases.get(index, [f"class {index}"])[0] for index in range(max(aliases) + 1))
    return Classes(ordered, aliases, printable(path), first_id)


def _spellings(given: Sequence[str]) -> list[str]:
    """List the names that a class goes by, its WordNet id first. `tench, Tinca tinca` is also each part."""
    names: list[str] = []
    for name in map(visible, given):
        match = _WNID_FIRST.fullmatch(name)
        names += [match[1].lower(), unquoted(match[2] or "")] if match else [name]
    parts = [unquoted(part) for name in names for part in re.split(f"[{DELIMITERS}]", name)]
    return sorted(dict.fromkeys(filter(None, names + parts)), key=lambda name: not is_wnid(name)) or [""]


def _no_repeats(path: Path, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if repr(data.setdefault(key, value)) != repr(value):  # NaN differs from itself
            _refuse(path, f"has the key {printable(key)} twice")
    return data


def _unpickled(path: Path) -> object:
    with path.open("rb") as file:
        try:
            return load_plain_data(file, path.stat().st_size)
        except UnreadablePickleError as error:
            _refuse(path, f"cannot be read: {printable(error)}")


def _refuse(path: Path, cause: str) -> NoReturn:
    raise BinfeedError(f"{printable(path)} {cause}. Give a file with a class a line, in the model's order.")
