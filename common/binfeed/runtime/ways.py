"""The ways in which this machine can run a model: its backends, and what each really computes in."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from binfeed.core.errors import UsageError
from binfeed.core.flags import given_flags
from binfeed.runtime.backends import PRECISIONS
from binfeed.runtime.backends.choose import backends_at_hand, backends_to_try, first_usable
from binfeed.runtime.backends.devices import Device
from binfeed.runtime.backends.session import DEFAULT_OPTIONS, Backend, BackendInfo, BackendOptions
from binfeed.runtime.models.model import Model

AS_IT_IS = "fp32"

_FOR_ALL = {"output_name", "inputs"}
_CPU_SIZES, _GPU_SIZES = (1, 8, 32), (1, 8, 32, 128)


class Way(NamedTuple):
    """A backend on a device, with a name that --precision takes. A converted file only runs `AS_IT_IS`."""

    backend: Backend
    device: Device
    precision: str

    @property
    def usual_batch_sizes(self) -> tuple[int, ...]:
        return _CPU_SIZES if str(self.device) == "cpu" else _GPU_SIZES

    def options(self, given: BackendOptions) -> BackendOptions:
        """Add the precision, unless the model's file has it, and drop what only other backends take."""
        others = given_flags(given).keys() - self.backend.options - _FOR_ALL
        own = replace(given, **{name: getattr(DEFAULT_OPTIONS, name) for name in others})
        return replace(own, precision=None if self.precision in (AS_IT_IS, "int8") else self.precision)

    def is_real(self, info: BackendInfo) -> bool:
        """Whether a session computes in this precision, and does not only round to it."""
        if self.precision == AS_IT_IS:
            return not info.emulated
        is_named = PRECISIONS[self.precision] in info.precision and "computed in" not in info.precision
        return is_named and not info.emulated


def is_float32(model: Model) -> bool:
    """Whether lower precisions can be made from the model."""
    if model.is_original or not model.has_onnx:
        return model.is_original
    file = model.onnx_file()
    return not (file.narrow_type or file.uses_float16 or file.weight_type == "int8")


def require_taken(given: BackendOptions, ways: Sequence[Way]) -> None:
    for name, (flag, *_) in given_flags(given).items():
        if name not in _FOR_ALL and not any(name in way.backend.options for way in ways):
            raise UsageError(f"{flag} applies to none of the backends that are tried. Leave it out.")


def ways_to_run(model: Model, device: str | None, backends: Sequence[str]) -> Iterator[Way]:
    """List them for the `backends` that are named, which must be usable, or else for all at hand."""
    for name in backends:
        first_usable(backends_to_try(model, name, device, DEFAULT_OPTIONS), DEFAULT_OPTIONS)
    for backend, on_device in backends_at_hand(model, device):
        if backends and backend.name not in backends:
            continue
        yield Way(backend, on_device, AS_IT_IS)
        if not is_float32(model):
            continue
        for precision in ("fp16", "bf16"):
            may_be_real = str(on_device) != "cpu" or on_device.has_arithmetic(PRECISIONS[precision])
            if precision in backend.precisions and may_be_real:
                yield Way(backend, on_device, precision)
        if "onnx" in backend.forms:
            yield Way(backend, on_device, "int8")
