"""Finds, loads and reads OpenMMLab configs, and imports the libraries and user modules that they need.

A config is Python, and loading it runs it.
"""

import argparse
import difflib
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias

from binfeed.core.errors import BinfeedError, UsageError, library_fault
from binfeed.core.extras import import_cv2, require_extra
from binfeed.core.quiet import library_logs_hidden
from binfeed.core.text import printable, shell_word, some_names

Config: TypeAlias = Any
"""An `mmengine.Config`. mmengine is an extra, and has no types."""

PHASES = ("train", "val", "test")

_PACKAGES = ("mmpretrain", "mmaction")
_PURPOSE = "An OpenMMLab config"
_VIDEO_DATASETS = ("VideoDataset", "RawframeDataset")
_WRAPPERS = ("ConcatDataset", "RepeatDataset")
_KEYS_READ = (
    *(f"{phase}_dataloader" for phase in PHASES),
    *("custom_imports", "data", "data_preprocessor", "default_scope", "model", "test_cfg"),
)
_SPACE_IN_AN_ITEM = re.compile(r"[^\s,\[(] +[^\s,\])]")
_DRN = "mmaction.models.localizers.drn"


def load_config(name: str, options: Sequence[str] = ()) -> Config:
    """Load a config by path or shipped name, merge in KEY=VALUE `options`, and import its custom_imports."""
    require_extra("openmmlab", _PURPOSE)
    import_cv2(_PURPOSE, same_bytes=False)
    path = _find(name)
    with library_logs_hidden():
        import mmengine

        try:
            config = mmengine.Config.fromfile(path, import_custom_modules=False)
        except (Exception, SystemExit) as error:
            raise BinfeedError(f"Cannot load {printable(path)}: {_load_fault(path, error)}") from error
        _merge_options(config, options)
        import_custom_modules(custom_modules(config))
    return config


def is_config(text: str) -> bool:
    """Whether `text` means a config: a .py file, `PACKAGE::NAME`, or a shipped name. Imports nothing."""
    if os.path.exists(text):
        return text.endswith(".py") and not os.path.isdir(text)
    return text.endswith(".py") or _split_package(text)[0] is not None or bool(_shipped_matches(text))


def is_video_config(config: Config) -> bool:
    """Whether the config is mmaction2's rather than mmpretrain's."""
    if scope := config.get("default_scope"):
        return bool(scope == "mmaction")
    plain = as_plain_data(config.to_dict())
    is_recognizer = "Recognizer" in str(section(plain, "model").get("type"))
    if is_recognizer or "videos_per_gpu" in section(plain, "data"):
        return True
    datasets = (part for phase in PHASES for part in inner_datasets(dataset_of_phase(plain, phase)[1]))
    return any(part.get("type") in _VIDEO_DATASETS for part in datasets)


def as_plain_data(value: Any) -> Any:
    """Copy a config's value with each mmaction2 `type` as its short name.

    Tuples stay tuples, since mmaction2 tells them from lists.
    """
    if isinstance(value, Mapping):
        plain = {key: as_plain_data(item) for key, item in value.items()}
        if isinstance(kind := plain.get("type"), type):
            kind = plain["type"] = f"{kind.__module__}.{kind.__name__}"
        if isinstance(kind, str) and kind.startswith(("mmaction.", "mmengine.dataset.")):
            plain["type"] = kind.rpartition(".")[2]
        return plain
    return type(value)(map(as_plain_data, value)) if type(value) in (list, tuple) else value


def section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    value = settings.get(key)
    return value if isinstance(value, dict) else {}


def type_name(step: Mapping[str, Any]) -> str:
    """Give the short name of a step's or a dataset's `type`, which may be a class or a dotted name."""
    kind = step.get("type")
    return str(getattr(kind, "__name__", kind)).rpartition(".")[2]


def dataset_of_phase(config: Mapping[str, Any], phase: str) -> tuple[str, Any]:
    """Give the key and the settings of a phase's dataset, where 1.x keeps them or else where 0.x does."""
    if settings := section(config, f"{phase}_dataloader").get("dataset"):
        return f"{phase}_dataloader.dataset", settings
    return f"data.{phase}", section(config, "data").get(phase)


def inner_datasets(settings: Any) -> Iterator[dict[str, Any]]:
    """Yield the datasets inside any lists, ConcatDataset and RepeatDataset."""
    if isinstance(settings, list | tuple):
        for part in settings:
            yield from inner_datasets(part)
    elif isinstance(settings, dict) and settings.get("type") in _WRAPPERS:
        yield from inner_datasets(settings.get("datasets") or settings.get("dataset"))
    elif isinstance(settings, dict):
        yield settings


def custom_modules(config: Config) -> dict[str, Any] | None:
    """Describe the config's `custom_imports` and where to find them, as plain data for another process."""
    if not config.get("custom_imports"):
        return None
    # OpenMMLab's own launchers put the project's folder on the path.
    folders = [os.getcwd(), str(Path(config.filename or "").resolve().parent)]
    settings = config.to_dict()["custom_imports"]
    return {"config": str(config.filename), "folders": folders, "settings": settings}


def import_custom_modules(modules: Mapping[str, Any] | None) -> None:
    """Import what `custom_modules` describes."""
    if not modules:
        return
    from mmengine.utils import import_modules_from_strings

    sys.path += [folder for folder in modules["folders"] if folder not in sys.path]
    _supply_missing_drn()
    without_multimodal("mmpretrain")
    try:
        import_modules_from_strings(**modules["settings"])
    except (Exception, SystemExit) as error:
        cause = library_fault(error.__context__ or error if isinstance(error, ImportError) else error)
        raise BinfeedError(
            f"Cannot import the custom_imports of {printable(modules['config'])}: {cause}. Modules are "
            "looked for on PYTHONPATH, in the current folder and beside the config."
        ) from error


def require_mmaction(purpose: str) -> None:
    """Fail in one line unless mmaction2 can be used. Imports OpenCV alone."""
    require_extra("openmmlab", purpose)
    if find_spec("mmaction") is None:
        raise BinfeedError(
            f"{purpose} needs mmaction2, which the [openmmlab] extra installs only on x86-64 Linux and "
            "Windows, since decord has no wheels elsewhere. Use such a machine."
        )
    import_cv2(purpose)


def without_multimodal(*libraries: str) -> None:
    """Keep OpenMMLab's models of pictures with text from being imported, as they fail with transformers 5.

    mmaction2 imports them wherever transformers is installed, and mmpretrain where pycocotools is too.
    """
    with library_logs_hidden():
        for library in filter(find_spec, libraries):
            vars(import_module(f"{library}.utils.dependency"))["WITH_MULTIMODAL"] = False


def import_mmaction_models() -> ModuleType:
    """Import `mmaction.models`, which takes seconds. Call this before anything builds an mmaction2 model."""
    require_mmaction("An mmaction2 model")
    _supply_missing_drn()
    without_multimodal("mmaction", "mmpretrain")
    with library_logs_hidden():
        return import_module("mmaction.models")


@contextmanager
def library_errors(failure: str, way_out: str) -> Iterator[None]:
    """Raise whatever OpenMMLab raises in the block as a BinfeedError: `failure: Type: gist. way_out`."""
    try:
        yield
    except BinfeedError:
        raise
    except Exception as error:
        raise BinfeedError(f"{failure}: {library_fault(error)}. {way_out}") from error


def _split_package(text: str) -> tuple[str | None, str]:
    package, separator, name = text.partition("::")
    package = package.removesuffix("2")  # mmaction2 is imported as mmaction
    return (package, name) if separator and package in _PACKAGES else (None, text)


def _shipped_configs(package: str | None) -> dict[str, Path]:
    """List the installed packages' configs by full name, as `mmpretrain::resnet/resnet18_8xb32_in1k.py`."""
    files = {}
    for module in (package,) if package else _PACKAGES:
        if (spec := find_spec(module)) and spec.origin:
            folder = Path(spec.origin).parent / ".mim" / "configs"
            for path in sorted(folder.rglob("*.py")):
                files[f"{module}::{path.relative_to(folder).as_posix()}"] = path
    return files


def _shipped_matches(text: str) -> dict[str, Path]:
    package, name = _split_package(text)
    name = name.removesuffix(".py") + ".py"
    shipped = _shipped_configs(package)
    if exact := {full: path for full, path in shipped.items() if full.endswith(f"::{name}")}:
        return exact
    # Only a bare name is looked up: a mistyped path must not load some other file. Nor is a base's name,
    # which is often that of a dataset.
    return {full: path for full, path in shipped.items() if path.name == name and "::_base_/" not in full}


def _find(name: str) -> Path:
    if os.path.isfile(name):
        return Path(name)
    matches = _shipped_matches(name)
    if len(matches) == 1:
        return next(iter(matches.values()))
    if matches:
        raise BinfeedError(
            f"Several configs are named {printable(name)}. Give one of {some_names(list(matches), limit=20)}."
        )
    package, rest = _split_package(name)
    by_stem = {path.stem: full for full, path in _shipped_configs(package).items()}
    close = difflib.get_close_matches(Path(rest).name.removesuffix(".py"), by_stem)
    hint = f"Close matches: {some_names([by_stem[stem] for stem in close])}." if close else "Check the path."
    raise BinfeedError(
        f"{printable(name)} is neither a file nor a config that {package or 'mmpretrain or mmaction2'} "
        f"ships. {hint}"
    )


def _load_fault(path: Path, error: BaseException) -> str:
    """Say why a config failed to load, with the file and line where they are known."""
    # mmengine parses copies without their names, so only its frames know which file of the chain failed.
    frames = list(traceback.walk_tb(error.__traceback__))
    chain = [
        os.path.abspath(frame.f_locals["filename"])
        for frame, _ in frames
        if frame.f_globals.get("__name__") == "mmengine.config.config" and "filename" in frame.f_locals
    ]
    file = chain[-1] if chain else os.path.abspath(path)
    within = "" if file == os.path.abspath(path) else f" of {printable(file)}"
    if isinstance(error, SyntaxError):
        if (error.text or "").startswith("\ufeff"):
            return f"line 1{within} begins with a byte order mark. mmengine needs UTF-8 without BOM."
        return f"line {error.lineno}{within} is not valid Python: {printable(error.msg)}."
    if isinstance(error, UnicodeDecodeError):
        return f"the text{within} is not UTF-8. Save it as UTF-8 without BOM."
    if isinstance(error, FileNotFoundError) and within and not os.path.exists(file):
        return (
            f"its _base_ {printable(file)} does not exist. A base is relative to the file that names it, "
            "or is a shipped one such as mmpretrain::_base_/default_runtime.py."
        )
    if isinstance(error, ModuleNotFoundError) and error.name == "pkg_resources":
        return "mmengine needs pkg_resources for a base with `::`. Run: pip install 'setuptools<81'"
    lines = [line for frame, line in frames if os.path.abspath(frame.f_code.co_filename) == file]
    return f"line {lines[-1]}{within} raised {library_fault(error)}." if lines else f"{library_fault(error)}."


def _merge_options(config: Config, options: Sequence[str]) -> None:
    from mmengine import DictAction

    for word in options:
        key, equals, value = word.partition("=")
        if not (key and equals):
            raise UsageError(f"--cfg-options takes KEY=VALUE words, and {shell_word(word)} is not one.")
        top = key.partition(".")[0]
        if top not in (*config, *_KEYS_READ) and (
            close := difflib.get_close_matches(top, _KEYS_READ, 1, 0.8)
        ):
            raise UsageError(
                f"The config has no {printable(top)}, so --cfg-options {shell_word(word)} would have no "
                f"effect. Did you mean {close[0]}?"
            )
        parsed = argparse.Namespace()
        try:
            DictAction([], "options")(None, parsed, [word])
            # mmengine drops every space, even from a path.
            is_text = isinstance(parsed.options[key], str)
            config.merge_from_dict({key: value.strip("'\" ")} if is_text else parsed.options)
        except Exception as error:
            raise UsageError(
                f"Cannot apply --cfg-options {shell_word(word)}: {library_fault(error)}."
            ) from error
        if not is_text and _SPACE_IN_AN_ITEM.search(value):
            raise UsageError(
                f"mmengine would drop the spaces from the items of --cfg-options {shell_word(word)}. "
                "Set it in the config instead."
            )


def _supply_missing_drn() -> None:
    """Register an empty DRN localiser: mmaction2 1.2's wheel lacks it, and `mmaction.models` imports it."""
    spec = find_spec("mmaction")
    if not (spec and spec.origin) or Path(spec.origin).parent.joinpath(*_DRN.split(".")[1:]).exists():
        return
    for name in (_DRN, f"{_DRN}.drn"):
        vars(sys.modules.setdefault(name, ModuleType(name)))["DRN"] = None
