"""The commands as Python calls them: silent unless asked, and with errors that name keywords, not flags."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from os import PathLike
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_origin

from binfeed.commands import bench as benching
from binfeed.commands import compare as comparing
from binfeed.commands import tune as tuning
from binfeed.commands import validate as validating
from binfeed.commands.results import ComparisonResult, RunResult
from binfeed.commands.tune import TuneResult
from binfeed.core.errors import BinfeedError, first_line, system_errors_explained
from binfeed.core.options import Option, declared
from binfeed.core.progress import captured_warnings, silence, warn, without_repeats
from binfeed.core.text import printable_lines

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", bound=RunResult | ComparisonResult | TuneResult)

_SENTENCE_END = re.compile(r"(?<=\.\s)|(?<=\n)")
# Such a sentence is about another command, and an indented line is a row of users' names.
_KEEPS_ITS_FLAGS = re.compile(
    r"^  |binfeed [a-z-]+ .*--|\bpreprocess\b|make the set|\b(export|verify|build|compare)-[a-z]+",
    re.IGNORECASE,
)
_FLAG = r"(?<![\w/-])(?:--(?P<no>no-)?(?P<name>[a-z][a-z0-9-]*)|-o\b)(?: (?P<next>-?\w[\w:=-]*(?:[.,]\w+)*))?"
_NUMBERS = re.compile(r"[-\d.,]+")


def _for_python(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    signature = inspect.signature(command)
    *named, others = signature.parameters.values()
    [keywords] = get_args(others.annotation)  # of Unpack[...]
    options = declared(keywords)
    with_arguments = options | {each.name: Option() for each in named}

    @functools.wraps(command)
    def call(*arguments: Arguments.args, **given: Arguments.kwargs) -> Result:
        verbose = given.pop("verbose", False)
        try:
            with _as_a_call(bool(verbose)) as warnings:
                result = command(*arguments, **given)
        except BinfeedError as error:
            if len(error.args) == 1:
                verbatim = [
                    *map(str, filter(_is_text, (*arguments, *given.values()))),
                    *_foreign_causes(error),
                ]
                error.args = (in_keywords(str(error), with_arguments, verbatim),)
            raise
        if verbose:
            sys.stdout.write(f"{printable_lines(result)}\n")
        return replace(result, warnings=tuple(dict.fromkeys([*warnings, *result.warnings])))

    # For help(), and a notebook's completion.
    listed = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_plain(kind))
        for name, kind in keywords.__annotations__.items()
    ]
    vars(call)["__signature__"] = signature.replace(parameters=[*named, *listed])
    lines = [f"    {name}: {in_keywords(each.help, options)}" for name, each in options.items()]
    call.__doc__ = "\n".join(
        [str(inspect.getdoc(command)), "    verbose: Print what the command would.", *lines]
    )
    return call


@contextmanager
def _as_a_call(verbose: bool) -> Iterator[list[str]]:
    """Yield the list that gathers the warnings, which a `verbose` call shows at its end."""
    warnings: list[str] = []
    with nullcontext() if verbose else silence(), without_repeats(), system_errors_explained():
        try:
            with captured_warnings() as warnings:
                yield warnings
        finally:
            for warning in warnings:
                warn(warning)


def _is_text(value: object) -> bool:
    return isinstance(value, str | PathLike)


def _foreign_causes(error: BaseException) -> Iterator[str]:
    """Yield what other code said, as far as an error of binfeed's may quote it."""
    while cause := error.__cause__:
        if not isinstance(error := cause, BinfeedError):
            yield first_line(cause)


def _plain(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def in_keywords(message: str, options: Mapping[str, Option], verbatim: Iterable[str] = ()) -> str:
    """Write the flags of a command's own `options` as keywords, but not within the `verbatim` texts."""
    kept = [re.escape(text) for text in verbatim if re.search(_FLAG, text)]

    def keyword(flag: re.Match[str]) -> str:
        name, following = (flag["name"] or "out").replace("-", "_"), flag["next"] or ""
        if flag["kept"] or name not in options:
            return flag[0]
        option = options[name]
        if option.is_switch:
            return f"{name}={not flag['no']} {following}".rstrip()
        if _NUMBERS.fullmatch(following) or following.isupper():
            return f"{name}=[{following}]" if "," in following else f"{name}={following}"
        if re.search("[^a-z]", following) or following in (*option.choices, "folders", "cpu"):
            return f'{name}="{following}"'
        return f"`{name}` {following}".rstrip()

    flags = re.compile(f"(?P<kept>{'|'.join(kept) or '(?!)'})|{_FLAG}")
    sentences = _SENTENCE_END.split(message)
    return "".join(each if _KEEPS_ITS_FLAGS.search(each) else flags.sub(keyword, each) for each in sentences)


bench = _for_python(benching.bench)
compare = _for_python(comparing.compare)
tune = _for_python(tuning.tune)
validate = _for_python(validating.validate)
