"""Runs a model on one of this machine's backends, and times it at each batch size."""

from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from binfeed.batches.reader import BatchSet, open_batches
from binfeed.core.doubts import doubt, gathering_caveats
from binfeed.core.errors import BinfeedError
from binfeed.core.flags import flag_words
from binfeed.core.progress import Remarks, note
from binfeed.core.publishing import Draft
from binfeed.core.text import counted
from binfeed.recipes.recipe import ImageRecipe
from binfeed.runtime.answers import named_inputs, plan_for_decoder, plan_outputs, sample_outputs
from binfeed.runtime.backends.choose import AUTO, backend_named, open_session
from binfeed.runtime.backends.devices import DeviceUnavailableError
from binfeed.runtime.backends.session import DEFAULT_OPTIONS, Arrays, BackendOptions, Session
from binfeed.runtime.backends.timing import Speed, review_timings, time_if_slow
from binfeed.runtime.compatibility import check_fit, require_memory, require_tensor
from binfeed.runtime.conversion import plan_conversion
from binfeed.runtime.loadgen import LoadOptions, measure_under_load
from binfeed.runtime.models.calibration_samples import fingerprints
from binfeed.runtime.models.model import Model, TensorSpec
from binfeed.runtime.remembered import RememberingSession
from binfeed.runtime.runner import PendingSet, Runner
from binfeed.runtime.views import Feed, filled, regroup

_MOST_TIMING_BATCHES = 8
_TIMING_BYTES = 128 << 20
_REFERENCE_BUDGET_S = 1.0


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How to run and time a model. With no `batch_sizes` it takes the set's.

    It `converts` a set that has the model's values in another layout or type, or else refuses it.
    """

    backend: str = AUTO
    device: str | None = None
    backend_options: BackendOptions = DEFAULT_OPTIONS
    batch_sizes: tuple[int, ...] = ()
    time_budget_s: float
    allow_mismatch: bool = False
    converts: bool = False
    load: LoadOptions = field(default_factory=LoadOptions)


class SessionRunner(Runner):
    """A model in a session. `source` is the set or dataset that it is to run on, as errors name it."""

    def __init__(self, model: Model, source: Path, options: RunOptions, remarks: Remarks) -> None:
        super().__init__(model, remarks)
        self.options, self._source = options, source
        self._speeds: dict[int, Speed] = {}
        self._timing_batches: list[Arrays] = []

    def check(self, tensors: BatchSet | ImageRecipe | None) -> None:
        """Refuse a set, or the recipe that will make one, as far as that needs no session."""
        if tensors is not None:
            self.model = self.model.for_input(str(tensors.dtype), tensors.sample_shape)
            if self.model.input:
                self._require_fit(tensors, self.model.input)
        if (path := self.options.backend_options.calibration) is not None:
            calibration = open_batches(path)
            if self.model.input:
                check_fit(
                    calibration, self.model, self.model.input, allow_mismatch=self.options.allow_mismatch
                )
            self.calibrated_on = fingerprints(calibration)

    def rehearse(self, tensors: BatchSet | ImageRecipe | None) -> None:
        """Refuse what `check` would, and what a session would if one opens with no export or build."""
        self.check(tensors)
        model, options = self.model, self.options
        is_quick = "engine" in model.forms or not backend_named(options.backend).compiles
        if tensors is None or model.is_original or model.is_live or not is_quick:
            return
        choices = options.backend_options
        with open_session(model, backend=options.backend, device=options.device, options=choices) as session:
            require_tensor(self._source, tensors, model, session.input, converts=self.options.converts)
            if isinstance(tensors, ImageRecipe):
                session.batch_sizes(options.batch_sizes, 1, self._sample_shape(tensors, session.input))

    def open(self, samples: BatchSet | PendingSet, stack: ExitStack) -> None:
        tensors, options = samples if isinstance(samples, BatchSet) else samples.recipe, self.options
        self.check(tensors)
        sample_shape, default_size = self._rows_for(self.model.input, samples)
        planned = replace(
            options.backend_options,
            batch_sizes=options.batch_sizes or (default_size,),
            sample_shape=sample_shape,
            row_per_view=isinstance(samples, BatchSet) and samples.is_video,
        )
        self._session = session = stack.enter_context(
            open_session(self.model, backend=options.backend, device=options.device, options=planned)
        )
        require_tensor(self._source, tensors, self.model, session.input, converts=self.options.converts)
        sample_shape, default_size = self._rows_for(session.input, samples)
        self.batch_sizes = session.batch_sizes(options.batch_sizes, default_size, sample_shape)
        self.info, self.time_budget_s = session.info, options.time_budget_s
        self.built_files = session.built_files
        self.input_kinds = {each.kind for each in session.further_inputs}

    def examples(self, batch_set: BatchSet) -> Arrays:
        session = self._session
        fit = check_fit(
            batch_set,
            self.model,
            session.input,
            allow_mismatch=self.options.allow_mismatch,
            converts=self.options.converts,
        )
        self.mismatches = fit.mismatches
        for line in fit.notes:
            self.remarks.note(line)
        self._feed = feed = Feed(batch_set, session.input.shape, fit.conversion)
        require_memory(feed, max(self.batch_sizes))
        if feed.splits_views:
            self.remarks.note(
                f"The model takes single views, so a batch size counts views ({feed.rows_a_sample:,} a "
                "video), and samples/s counts videos."
            )
        rows = session.input.shape[0] or min(2, max(self.batch_sizes))  # two tell a batch axis from others
        answer = self._first_answer(feed.first_rows(rows), rows)
        with gathering_caveats() as caveats:
            if self.options.backend_options.any_length:
                self._plans = plan_for_decoder(answer, feed)
            else:
                self._plans = plan_outputs(answer, rows, self.model, feed, self.remarks)
        examples = {plan.name: plan.example for plan in self._plans}
        self._plans = [plan.without_values() for plan in self._plans]
        self.caveats += [*session.caveats, *caveats]
        self.took_another_output = bool(session.output_choice and not session.output_choice.has_first)
        self.unstored_outputs = [
            *(name for name in answer if name not in examples),
            *session.left_out_outputs,
        ]
        return examples

    def as_fed(self, samples: NDArray[Any]) -> NDArray[Any]:
        return self._feed.rows(samples)

    def samples_a_batch(self, batch_size: int) -> int:
        return max(1, batch_size // self._feed.rows_a_sample)

    def outputs(
        self, batches: Iterator[NDArray[Any]], batch_size: int, first: int
    ) -> Generator[Arrays, None, None]:
        def kept_for_timing(batch: NDArray[Any]) -> NDArray[Any]:
            most = min(_MOST_TIMING_BATCHES, _TIMING_BYTES // batch.nbytes) if len(batch) == batch_size else 0
            if not first and len(self._timing_batches) < max(1, most):
                self._timing_batches.append(
                    self._inputs(batch, len(self._timing_batches) * batch_size, batch_size)
                )
            return batch

        rows = regroup(map(self.as_fed, batches), batch_size)
        return sample_outputs(self._answering(), map(kept_for_timing, rows), self._feed, self._plans, first)

    def _answering(self) -> Session:
        return self._session

    def speed_alone(self) -> Speed:
        """Time the first batch size on the set's first samples, with no pass over the rest."""
        size, feed = self.batch_sizes[0], self._feed
        batch = feed.first_rows(min(size, feed.batch_set.sample_count * feed.rows_a_sample))
        speed = self._session.measure_speed([self._inputs(batch, 0, size)], self.options.time_budget_s)
        return speed._replace(throughput=speed.throughput / feed.rows_a_sample)

    def speed(self, batch_size: int, draft: Draft) -> Speed:
        session, load, budget_s = self._session, self.options.load, self.options.time_budget_s
        speed = self._measure(batch_size)
        self._timing_batches.clear()
        speed = speed._replace(throughput=speed.throughput / self._feed.rows_a_sample)
        if load.scenario:
            found = measure_under_load(
                session, self._feed, batch_size, speed.throughput, load, budget_s, draft
            )
            if found.fault:
                self.remarks.warn(f"LoadGen's result at batch size {batch_size} is INVALID: {found.fault}")
            speed = speed._replace(under_load=found)
        self._speeds[batch_size] = speed
        return speed

    def _measure(self, batch_size: int) -> Speed:
        return self._session.measure_speed(self._timing_batches, self.options.time_budget_s)

    def review(self) -> None:
        review_timings(self._speeds, self.options.time_budget_s, self.remarks)
        self.remarks.notes.extend(self._session.notes)  # shown already
        self.remarks.warnings.extend(self._session.warnings)
        self.info, self.model_bytes = self._session.info, self._session.model_bytes

    def flags(self) -> list[str]:
        options, sizes = self.options, ",".join(map(str, self.batch_sizes))
        return [
            *("--backend", self.info.name, "--device", self.info.device, "--batch-size", sizes),
            *flag_words(options.backend_options),
            *flag_words(options.load),
            *("--time-budget", f"{options.time_budget_s:g}"),
            *(["--allow-mismatch"] if options.allow_mismatch else []),
            *(["--convert"] if self._feed.conversion else []),
        ]

    def _require_fit(self, tensors: BatchSet | ImageRecipe, input_spec: TensorSpec) -> None:
        if isinstance(tensors, BatchSet):
            check_fit(
                tensors,
                self.model,
                input_spec,
                allow_mismatch=self.options.allow_mismatch,
                converts=self.options.converts,
            )
        else:
            require_tensor(self._source, tensors, self.model, input_spec, converts=self.options.converts)

    def _rows_for(
        self, input_spec: TensorSpec | None, samples: BatchSet | PendingSet
    ) -> tuple[tuple[int, ...], int]:
        """Give the shape of a batch's row, and the default batch size, which a scenario may set."""
        samples_a_query = self.options.load.samples_a_query
        if isinstance(samples, PendingSet):
            return self._sample_shape(samples.recipe, input_spec), samples_a_query or samples.batch_size
        feed = (
            Feed(samples, input_spec.shape, plan_conversion(samples, self.model, input_spec))
            if input_spec
            else Feed(samples, ())
        )
        return feed.row_shape, (samples_a_query or samples.batch_size) * feed.rows_a_sample

    def _sample_shape(self, recipe: ImageRecipe, input_spec: TensorSpec | None) -> tuple[int, ...]:
        conversion = plan_conversion(recipe, self.model, input_spec) if input_spec else None
        return (conversion.taken if conversion else recipe).sample_shape

    def _inputs(self, batch: NDArray[Any], first: int, rows: int) -> Arrays:
        """Give the inputs for the samples from `first` on, which are repeated to fill `rows`."""
        return named_inputs(
            self._session, filled(batch, rows), self._feed.batch_set, range(first, first + len(batch))
        )

    def _first_answer(self, batch: NDArray[Any], rows: int) -> Arrays:
        session = self._session
        try:
            return session.run(self._inputs(batch, 0, rows))
        except BinfeedError as error:
            with suppress(BinfeedError):
                if rows > 1 and session.input.shape[0] is None and "--batch-size 1" not in str(error):
                    session.run(self._inputs(batch[:1], 0, 1))
                    error.args = (
                        f"{error}\nIt does run a batch of 1, so something within it is fixed to that, though "
                        "its input is open. Pass --batch-size 1, or export it with a dynamic batch "
                        "throughout.",
                    )
            raise


class ReferenceRunner(SessionRunner):
    """The model that `port` was made from, run as its kind says a reference is. It opens after the port.

    Unless a gate `needs_speed`, that is only for information, and is measured briefly at one batch size.
    """

    def __init__(
        self, model: Model, source: Path, port: Runner, of_port: RunOptions, *, needs_speed: bool
    ) -> None:
        assert model.reference is not None
        device, budget_s = of_port.device, of_port.time_budget_s
        # Another runtime's device, such as OpenVINO's npu, is none of the reference's.
        uses_gpu = model.reference.uses_gpu and (device is None or device.startswith("cuda"))
        plain = BackendOptions(
            output_name=of_port.backend_options.output_name,
            tf32=not model.reference.uses_gpu,
            inputs=of_port.backend_options.inputs,
            threads=of_port.backend_options.threads if needs_speed else None,
            optional_inputs=True,
            renamed_output=True,
            any_length=of_port.backend_options.any_length,
        )
        options = RunOptions(
            backend=model.reference.backend,
            device=device if uses_gpu else "cpu",
            backend_options=plain,
            time_budget_s=budget_s if needs_speed else min(budget_s, _REFERENCE_BUDGET_S),
            allow_mismatch=of_port.allow_mismatch,
            converts=True,
        )
        super().__init__(model, source, options, Remarks())
        self._port, self._needs_speed, self._how = port, needs_speed, model.reference.description
        self._remembering: RememberingSession | None = None

    def open(self, samples: BatchSet | PendingSet, stack: ExitStack) -> None:
        sizes = self._port.batch_sizes
        if self.model.input and self.model.input.shape[0]:
            sizes = ()  # it has only one
        elif not self._needs_speed:
            sizes = [samples.batch_size] if isinstance(samples, BatchSet) and samples.is_video else sizes[:1]
        self.options = replace(self.options, batch_sizes=tuple(sizes))
        note(f"Running the reference, {self.model.name}, {self._how}.")
        try:
            super().open(samples, stack)
        except DeviceUnavailableError as error:  # TensorRT may have a GPU that this PyTorch cannot use
            if self.options.device == "cpu":
                raise
            note(f"The reference runs on the CPU. {error}")
            self.options = replace(self.options, device="cpu")
            super().open(samples, stack)

    def examples(self, batch_set: BatchSet) -> Arrays:
        examples, choices = super().examples(batch_set), self.options.backend_options
        if (
            conversion := self._feed.conversion
        ) and conversion.given.quantisation != conversion.taken.quantisation:
            with gathering_caveats() as caveats:
                doubt(
                    "quantised-inputs",
                    "The set is quantised already, so the reference would get the port's rounded and clipped "
                    "values, and the verdict would not cover that loss.",
                    "Give float tensors, without --quantize",
                )
            self.caveats += caveats
        # The command that repeats the run names only what this model has.
        output_name = choices.output_name if choices.output_name in examples else None
        inputs = [f"{each.name}={each.kind}" for each in self._session.further_inputs]
        self.options = replace(
            self.options, backend_options=replace(choices, output_name=output_name, inputs=inputs)
        )
        return examples

    def _answering(self) -> Session:
        if self._remembering is None and (identity := self.model.identity) is not None:
            with suppress(BinfeedError):  # a cache that cannot be written only costs time
                self._remembering = RememberingSession(
                    self._session, [identity, repr(self.options.backend_options)]
                )
        return self._remembering or self._session

    def _measure(self, batch_size: int) -> Speed:
        if not (self._needs_speed or self.info.device.startswith("cuda")):
            run = self._session.for_timing().run
            if speed := time_if_slow(run, self._timing_batches, batch_size, _REFERENCE_BUDGET_S):
                return speed
        return super()._measure(batch_size)

    @property
    def reused_samples(self) -> int:
        return self._remembering.reused_rows // self._feed.rows_a_sample if self._remembering else 0

    def review(self) -> None:
        if self.reused_samples:
            self.remarks.note(
                f"The reference's outputs for {counted(self.reused_samples, 'sample')} are an earlier run's, "
                "with the same weights, code, tensors and libraries. Its speed is measured anew."
            )
        super().review()
