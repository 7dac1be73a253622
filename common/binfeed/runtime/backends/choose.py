"""Opens a session on the backend that was asked for, or on the best one at hand."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from typing import Literal

from binfeed.batches.reader import open_batches
from binfeed.core.errors import BinfeedError, UsageError
from binfeed.core.extras import EXTRAS, has_extra
from binfeed.core.flags import given_flags
from binfeed.core.progress import note
from binfeed.runtime.backends import BACKENDS, PYTHON_BACKENDS
from binfeed.runtime.backends.devices import Device, DeviceUnavailableError
from binfeed.runtime.backends.session import DEFAULT_OPTIONS, Backend, BackendOptions, Session
from binfeed.runtime.models.model import Model

AUTO = "auto"

_FORM_WORDS = {"torch": "the name of the PyTorch model", "onnx": "the ONNX file"}


def backend_named(name: str) -> Backend:
    backend: Backend = import_module((BACKENDS | PYTHON_BACKENDS)[name]).BACKEND
    return backend


@contextmanager
def open_session(
    model: Model, *, backend: str = AUTO, device: str | None = None, options: BackendOptions = DEFAULT_OPTIONS
) -> Iterator[Session]:
    """Open `model`, choosing the backend and device unless named. It is exported or built as needed."""
    passed_over: list[str] = []
    candidates = backends_to_try(model, backend, device, options)
    for candidate, on_device in candidates:
        with ExitStack() as stack:
            try:
                candidate.probe(on_device, options)
                prepared, remaining = _quantised(model, on_device, options)
                with prepared.loading():
                    session = candidate.open(prepared, on_device, remaining, stack)
            except DeviceUnavailableError as error:
                passed_over.append(str(error))
                continue
            if (backend == AUTO and candidate.name in BACKENDS) or passed_over:
                why = _why(model, candidates, candidate, device, options) if backend == AUTO else []
                choice = f"Chose {candidate.name} on {on_device}."
                note(" ".join([choice, *why, "\n".join(passed_over)]).rstrip())
            yield session
            return
    raise DeviceUnavailableError("\n".join(dict.fromkeys(passed_over)))


def backends_at_hand(model: Model, device: str | None) -> list[tuple[Backend, Device]]:
    """List the backends that can run the model here, each on its best device. It installs none."""
    found = []
    for backend in _able(model):
        if backend.name not in EXTRAS or has_extra(backend.name):
            with suppress(BinfeedError):
                for _, on_device in backends_to_try(model, backend.name, device, DEFAULT_OPTIONS):
                    with suppress(DeviceUnavailableError):
                        backend.probe(on_device, DEFAULT_OPTIONS)
                        found.append((backend, on_device))
                        break
    return found


def first_usable(
    candidates: Sequence[tuple[Backend, Device]], options: BackendOptions
) -> tuple[Backend, list[str]]:
    """Find the first candidate that can run here, and why those before it cannot. Nothing is opened."""
    passed_over = []
    for backend, device in candidates:
        try:
            backend.probe(device, options)
        except DeviceUnavailableError as error:
            passed_over.append(str(error))
        else:
            return backend, passed_over
    raise DeviceUnavailableError("\n".join(dict.fromkeys(passed_over)))


def backends_to_try(
    model: Model, backend: str, device: str | None, options: BackendOptions
) -> list[tuple[Backend, Device]]:
    """List the candidates, best first: any GPU before the CPU, and then in the order of BACKENDS."""
    backends = _automatic(model) if backend == AUTO else [backend_named(backend)]
    objections = [_objection(each, model, options) for each in backends]
    willing = [each for each, objection in zip(backends, objections, strict=True) if not objection]
    if not willing:
        raise UsageError(objections[0])
    offered = [(each, found) for each in willing for found in each.devices(device)]
    pairs = [(each, found) for each, found in offered if found.gpu is not None or not each.gpu_only]
    pairs.sort(key=lambda pair: pair[1].gpu is None)
    # Where only a GPU will do, its backend gets to say what is missing.
    return pairs or [(willing[0], Device(gpu=0) if device is None else offered[0][1])]


def _quantised(model: Model, device: Device, options: BackendOptions) -> tuple[Model, BackendOptions]:
    """Meet --precision int8, if it was given, with an ONNX file that the backend then runs as it is."""
    if options.calibration is None:
        return model, options
    from binfeed.runtime.models.int8.quantiser import quantised_model

    target: Literal["cpu", "tensorrt"] = "cpu" if device.gpu is None else "tensorrt"
    quantised = quantised_model(model, open_batches(options.calibration), target, options.keep_float)
    return quantised, _without_int8(options)


def _without_int8(options: BackendOptions) -> BackendOptions:
    return replace(options, precision=None, calibration=None, keep_float=())


def _able(model: Model) -> list[Backend]:
    return [each for each in map(backend_named, BACKENDS | PYTHON_BACKENDS) if each.forms & model.forms]


def _automatic(model: Model) -> list[Backend]:
    """List the backends that auto considers."""
    able = _able(model)
    return [each for each in able if not each.only_by_name] or able


def _objection(backend: Backend, model: Model, options: BackendOptions) -> str | None:
    """Say why a backend cannot take this model with these options, on any machine."""
    able = _able(model)
    if not backend.forms & model.forms:
        other_form = "".join(
            f", or {_FORM_WORDS[form]} as the model" for form in _FORM_WORDS.keys() & backend.forms
        )
        fitting = _automatic(model)[-1].name
        way_out = f"Pass --backend {fitting}{other_form}" if fitting in BACKENDS else "Leave --backend out"
        return f"{model.name} is {model.description}, which the {backend.name} backend cannot run. {way_out}."
    if options.inputs and model.is_original and "torch" not in backend.forms:
        return f"The export of {model.name} would take only the batch. For --input, pass --backend torch."
    if options.calibration is not None:
        if not model.has_onnx:
            return f"--precision int8 quantises an ONNX graph, and {model.name} is {model.description}."
        if "onnx" not in backend.forms:
            return f"--precision int8 does not apply to the {backend.name} backend. Leave --backend out."
        options = _without_int8(options)

    def honours(each: Backend, field: str) -> bool:
        return options.precision in each.precisions if field == "precision" else field in each.options

    for field, words in given_flags(options).items():
        if not honours(backend, field):
            others = "".join(f", or pass --backend {each.name}" for each in able if honours(each, field))
            flag = " ".join(words) if field == "precision" else words[0]
            return f"{flag} does not apply to the {backend.name} backend. Leave it out{others}."
    return backend.objection(model, options)


def _why(
    model: Model,
    candidates: Sequence[tuple[Backend, Device]],
    chosen: Backend,
    device: str | None,
    options: BackendOptions,
) -> list[str]:
    """Say why auto took the best backend, or never tried it."""
    best = backend_named(next(iter(BACKENDS)))
    if chosen is best:
        only_choice = _able(model) == [best]
        return [
            f"The model is {model.description}." if only_choice else f"{best.title} and a GPU are both here."
        ]
    if candidates[0][0] is best or not best.gpu_only or not best.forms & model.forms:
        return []
    if _objection(best, model, options):
        return [f"{best.title} does not take these options."]
    lack = "does not run on a CPU" if device else "needs an NVIDIA GPU, and none is visible"
    return [f"{best.title} {lack}."]
