"""Folders of results that appear whole or not at all, over nothing but an earlier result's own files."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from binfeed.core.checked_json import from_json
from binfeed.core.errors import BinfeedError
from binfeed.core.files import write_json, writing
from binfeed.core.locks import locked
from binfeed.core.ownership import ForeignFileError, require_replaceable
from binfeed.core.text import some_names

_DRAFT = ".binfeed-draft"
_SWAPPING = ".binfeed-swapping"  # lists the folder's own files while it has no record


@dataclass(frozen=True, kw_only=True)
class ResultFolder:
    """A kind of folder, such as a run. `record` is the JSON file that says which other files are its own.

    `listed` reads those names from a folder's record, with the command that made it if that is known, or
    raises BinfeedError. No other command than `made_by` replaces a result. `names` matches every file that
    the kind can have, and `fixed_names` are those that it always has. A folder that is `exclusive` is never
    begun among other files.
    """

    noun: str
    record: str
    listed: Callable[[Path], tuple[str | None, Collection[str]]]
    names: re.Pattern[str]
    fixed_names: tuple[str, ...]
    exclusive: bool
    made_by: str

    def of(self, command: str) -> "ResultFolder":
        """Give the same kind of folder, as another command makes it."""
        return replace(self, made_by=command)

    def require_free(self, folder: Path, names: Collection[str] = ()) -> set[str]:
        """Refuse a folder where anything foreign is in the way, and name the earlier result's files."""
        if os.path.lexists(folder) and not folder.is_dir():
            raise BinfeedError(
                f"{folder} is not a folder. Give -o a new or empty folder for the {self.noun}."
            )
        own = self._own_files(folder)
        others = sorted(set(os.listdir(folder)) - {_DRAFT, _SWAPPING}) if folder.exists() else []
        if self.exclusive and others and not own:
            raise ForeignFileError(
                f"{folder} holds {some_names(others)}, and is not a {self.noun} that this binfeed can "
                "replace. Give -o a new or empty folder."
            )
        require_replaceable(
            [folder / name for name in dict.fromkeys([*self.fixed_names, *names])],
            lambda path: path.relative_to(folder).as_posix() in own,
            what=f"a file of an earlier {self.noun}",
            way_out="Give -o another folder.",
        )
        return own

    def withdraw(self, folder: Path) -> None:
        """Delete the earlier result, the record last, so that a failed rerun leaves none to be believed."""
        with writing(folder):
            for name in sorted(self.require_free(folder), key=lambda name: name == self.record):
                (folder / name).unlink(missing_ok=True)

    def _own_files(self, folder: Path) -> set[str]:
        listed: Collection[str] = ()
        if (folder / _SWAPPING).exists():
            with suppress(ValueError):  # a damaged list vouches for no file
                listed = from_json(list[str], json.loads((folder / _SWAPPING).read_bytes()))
        else:
            made_by = None
            with suppress(BinfeedError):
                made_by, names = self.listed(folder)
                listed = [self.record, *names]
            if made_by not in (None, self.made_by):
                raise ForeignFileError(
                    f"{folder} holds a {self.noun} that {made_by} made, which {self.made_by} does not "
                    "replace. Delete it, or give -o another folder."
                )
        return set(filter(self.names.fullmatch, listed))


@dataclass(frozen=True)
class Draft:
    """A result being made in the hidden folder `path`. `publish` makes it `folder`."""

    kind: ResultFolder
    folder: Path
    path: Path

    def file(self, name: str) -> Path:
        """Give the path to write the file `name` at, once its place in the folder is known to be free."""
        with writing(self.folder):
            self.kind.require_free(self.folder, [name])
            (self.path / name).parent.mkdir(exist_ok=True)
        return self.path / name

    def names(self) -> list[str]:
        """List the files written so far."""
        return sorted(
            file.relative_to(self.path).as_posix() for file in self.path.rglob("*") if file.is_file()
        )

    def publish(self) -> None:
        """Replace the earlier result. The folder stays, as it may be a mount point or hold other files.

        The record leaves first and arrives last, so no reader sees a mix of two results.
        """
        with writing(self.folder):
            if not self.folder.exists():
                self.path.rename(self.folder)
                return
            names = sorted(self.names(), key=lambda name: name == self.kind.record)
            earlier = self.kind.require_free(self.folder, names)
            write_json(self.folder / _SWAPPING, sorted({*earlier, *names}))
            for name in sorted(earlier, key=lambda name: name != self.kind.record):
                (self.folder / name).unlink(missing_ok=True)
            for name in names:
                (self.folder / name).parent.mkdir(exist_ok=True)
                (self.path / name).replace(self.folder / name)
            for emptied in {Path(name).parent for name in earlier} - {Path(name).parent for name in names}:
                with suppress(OSError):
                    (self.folder / emptied).rmdir()
            (self.folder / _SWAPPING).unlink()


@contextmanager
def drafting(kind: ResultFolder, folder: Path) -> Iterator[Draft]:
    """Check at once that a result can be written at `folder`. What is not published leaves nothing behind."""
    with ExitStack() as stack:
        with writing(folder):
            kind.require_free(folder)
            path = folder / _DRAFT if folder.exists() else folder.with_name(f".{folder.name}{_DRAFT}")
            path.mkdir(parents=True, exist_ok=True)
            stack.enter_context(locked(folder, path, os.O_RDONLY | os.O_DIRECTORY))
            stack.callback(shutil.rmtree, path, ignore_errors=True)
            for entry in path.iterdir():  # what a killed command left
                if entry.is_dir():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
        yield Draft(kind, folder, path)
