"""The commands as Python calls them: silent unless asked, and with errors that name keywords, not flags."""

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Annotated, Any, ParamSpec, TypeVar, get_args, get_origin

from binfeed.commands import bench as benching
from binfeed.commands import compare as comparing
from binfeed.commands import validate as validating
from binfeed.commands.results import ComparisonResult, RunResult
from binfeed.core.errors import BinfeedError, system_errors_explained
from binfeed.core.options import Option, declared
from binfeed.core.progress import captured_warnings, silence, warn, without_repeats
from binfeed.core.text import printable_lines

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", RunResult, ComparisonResult)

_SENTENCE_END = re.compile(r"(?<=\.\s)|(?<=\n)")
_OTHER_COMMAND = re.compile(r"binfeed [a-z-]+ .*--|\bpreprocess\b|\b(export|verify|build|compare)-[a-z]+")
_FLAG = re.compile(
    r"(?<![\w/-])(?:--(?P<no>no-)?(?P<name>[a-z][a-z0-9-]*)|-o\b)(?: (?P<next>[\w:=-]+(?:[.,]\w+)*))?"
)
_VALUE = re.compile(r"[^a-z]")


def _for_python(command: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    signature = inspect.signature(command)
    *named, others = signature.parameters.values()
    [keywords] = get_args(others.annotation)  # of Unpack[...]
    options = declared(keywords)

    @functools.wraps(command)
    def call(*arguments: Arguments.args, **given: Arguments.kwargs) -> Result:
        verbose = given.pop("verbose", False)
        warnings: list[str]
        with _as_a_call(bool(verbose), options, [each.name for each in named]) as warnings:
            result: Result = command(*arguments, **given)
        if verbose:
            sys.stdout.write(f"{printable_lines(result)}\n")
        return replace(result, warnings=tuple(dict.fromkeys([*warnings, *result.warnings])))

    # For help(), and a notebook's completion.
    listed: list[inspect.Parameter] = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=_plain(kind))
        for name, kind in keywords.__annotations__.items()
    ]
    vars(call)["__signature__"] = signature.replace(parameters=[*named, *listed])
    lines: list[str] = [
        f"    {name}: {in_keywords(each.help, options, [])}" for name, each in options.items()
    ]
    call.__doc__ = "\n".join(
        [str(inspect.getdoc(command)), "    verbose: Print what the command would.", *lines]
    )
    return call


@contextmanager
def _as_a_call(verbose: bool, options: Mapping[str, Option], arguments: list[str]) -> Iterator[list[str]]:
    """Yield the list that gathers the warnings, which a `verbose` call shows at its end."""
    warnings: list[str] = []
    with nullcontext() if verbose else silence(), without_repeats():
        try:
            with system_errors_explained(), captured_warnings() as warnings:
                yield warnings
        except BinfeedError as error:
            if len(error.args) == 1:
                error.args = (in_keywords(str(error), options, arguments),)
            raise
        finally:
            for warning in warnings:
                warn(warning)


def _plain(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def in_keywords(message: str, options: Mapping[str, Option], arguments: list[str]) -> str:
    """Write each flag of a command's own as its keyword, except in a sentence about another command."""

    def keyword(flag: re.Match[str]) -> str:
        name, following = (flag["name"] or "out").replace("-", "_"), flag["next"] or ""
        if name not in options and name not in arguments:
            return flag[0]
        option = options.get(name, Option())
        if option.is_switch:
            return f"{name}={not flag['no']} {following}".rstrip()
        is_value = _VALUE.search(following) or following in (*option.choices, "folders", "cpu")
        return f"{name}={following}" if is_value else f"{name}= {following}".rstrip()

    sentences = _SENTENCE_END.split(message)
    return "".join(each if _OTHER_COMMAND.search(each) else _FLAG.sub(keyword, each) for each in sentences)


bench = _for_python(benching.bench)
compare = _for_python(comparing.compare)
validate = _for_python(validating.validate)
