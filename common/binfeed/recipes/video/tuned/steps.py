"""Reads a pipeline's steps strictly: an argument that nobody asked for is not covered."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

Accepts = Callable[[Any], bool]


class NotCoveredError(Exception):
    """The tuned path cannot promise mmaction2's bytes. The message is a phrase that names the step."""


def is_count(value: object) -> bool:
    return type(value) is int and value > 0


def is_pair_of(accepts: Accepts, value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 2 and all(map(accepts, value))


def one_of(*choices: object) -> Accepts:
    return lambda value: value in choices


def anything(_value: object) -> bool:
    return True


is_flag = one_of(False, True)


class Step:
    def __init__(self, step: Mapping[str, Any]) -> None:
        self.written = dict(step)
        self._unread = dict(step)
        kind = self._unread.pop("type", None)
        self.kind = kind if isinstance(kind, str) else repr(kind)
        self.read("_scope_", one_of("mmaction"), "mmaction")  # mmengine marks what a base with `::` gave

    def read(self, name: str, accepts: Accepts, default: Any = None) -> Any:
        """`default` is mmaction2's, and has to be accepted too."""
        value = self._unread.pop(name, default)
        if not accepts(value):
            raise NotCoveredError(f"{self.kind} with {name}={value!r}")
        return value

    def require_all_read(self) -> None:
        for name, value in self._unread.items():
            raise NotCoveredError(f"{self.kind} with {name}={value!r}")


class Steps:
    """A pipeline, consumed from its start."""

    def __init__(self, pipeline: Sequence[Mapping[str, Any]]) -> None:
        self._left = [Step(step) for step in pipeline]
        self._taken: list[Step] = []

    def take_if(self, *kinds: str) -> Step | None:
        if not self._left or self._left[0].kind not in kinds:
            return None
        self._taken.append(self._left.pop(0))
        return self._taken[-1]

    def take(self, *kinds: str) -> Step:
        if step := self.take_if(*kinds):
            return step
        raise NotCoveredError(self._left[0].kind if self._left else f"a pipeline without {kinds[0]}")

    def require_all_read(self) -> None:
        if self._left:
            raise NotCoveredError(self._left[0].kind)
        for step in self._taken:
            step.require_all_read()
