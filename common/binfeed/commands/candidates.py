"""tune's search: makes each candidate's model, times it alone, and judges from the fastest down."""

import hashlib
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from binfeed.batches.reader import BatchSet
from binfeed.batches.stream import StreamedSet
from binfeed.commands.quantize import QuantizeOptions, quantize
from binfeed.commands.recorder import machine_info
from binfeed.commands.sides import COMPARISON, PAGE, Sides, ValidateOptions
from binfeed.commands.verifier import Verifier
from binfeed.core.errors import BinfeedError, UnusableSamplesError
from binfeed.core.files import files_sha256, replacing
from binfeed.core.progress import Remarks, note, silence
from binfeed.core.text import counted
from binfeed.reports.page import withdraw_page
from binfeed.runtime.backends import PRECISIONS
from binfeed.runtime.models.int8 import Target
from binfeed.runtime.models.kinds import find_model
from binfeed.runtime.models.model import ModelOptions
from binfeed.runtime.models.reference import Side
from binfeed.runtime.session_runner import SessionRunner
from binfeed.runtime.ways import Way, is_float32
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.result import COMPARISON_FOLDER, MAX_DROP
from binfeed.verdict.run import software_versions
from binfeed.verdict.tuning import Candidate, Tuning

CANDIDATES, MODELS = "candidates", "models"

_SECOND_TIMING_S = 1.0  # a judged run times itself again, which matters only to a gate on speed


class Search:
    """One search in `options.out`. It takes over the results of an `interrupted` one with the same inputs."""

    def __init__(
        self,
        port: Side,
        reference: Side,
        batch_set: BatchSet,
        calibration: BatchSet | None,
        options: ValidateOptions,
        verifier: Verifier,
        interrupted: Tuning | None,
    ) -> None:
        self._port, self._reference, self._batch_set = port, reference, batch_set
        self._calibration, self._options, self._verifier = calibration, options, verifier
        self._tuning = Tuning(self._key(), [])
        is_same = interrupted is not None and interrupted.key == self._tuning.key
        self._earlier = (
            {each.name: each for each in interrupted.candidates} if interrupted and is_same else {}
        )
        self._files: dict[str, Side | BinfeedError] = {}
        self._setups: dict[str, tuple[Side, ValidateOptions]] = {}

    def _key(self) -> str:
        batch_set, options = self._batch_set, replace(self._options, reference=None)
        samples = (
            [batch_set.origin, batch_set.recipe] if isinstance(batch_set, StreamedSet) else batch_set.identity
        )
        models = [(side.model.name, side.model.sha256) for side in (self._port, self._reference)]
        parts = samples, models, self._calibration and self._calibration.identity, options
        return hashlib.sha256(ascii([parts, machine_info(), software_versions()]).encode()).hexdigest()

    def run(self, ways: Sequence[Way]) -> tuple[Tuning, list[str], float | None]:
        """Give the finished search, what must be said beside its result, and any limit on the drop."""
        options, gates = self._options, self._options.gates
        if self._earlier:
            note(f"Resuming an interrupted search, with {counted(len(self._earlier), 'candidate')} timed.")
        else:
            for folder in (options.out / CANDIDATES).glob("*/"):  # so that no earlier PASS is left
                COMPARISON_FOLDER.of(options.made_by).withdraw(folder / COMPARISON)
                withdraw_page(folder / PAGE, options.made_by)
        reference_run = None
        if options.order_seed is None and gates.max_slowdown is None:  # or each candidate needs its own
            alone = self._sides(self._port, replace(options, batch_sizes=()))
            reference_run = alone.run_reference(self._batch_set, self._verifier)
        for way in ways:
            for candidate in self._timed(way):
                self._record(candidate)
        entrants = [each for each in self._tuning.candidates if each.name in self._setups]
        remarks, limit = list[str](), None
        for candidate in entrants:
            if candidate.verdict not in (None, "PASS"):
                continue
            side, own = self._setups[candidate.name]
            budget_s = own.time_budget_s
            if gates.max_slowdown is None and gates.max_latency_ms is None:
                budget_s = min(budget_s, _SECOND_TIMING_S)
            sides = self._sides(side, replace(own, candidates=len(entrants), time_budget_s=budget_s))
            note(f"Judging {candidate.name}.")
            try:
                comparison = sides.judge(self._batch_set, self._verifier, reference_run)
            except UnusableSamplesError:
                raise
            except BinfeedError as error:
                self._record(replace(candidate, verdict=None, finding=str(error)))
                continue
            self._record(candidate.judged(comparison))
            limit = next((gate.limit for gate in comparison.gates if gate.gate == MAX_DROP), None)
            remarks = [
                f"Hardware: {comparison.run.record.device_name}.",
                *comparison.caveats,
            ]
            if comparison.verdict == "PASS":
                built = self._copied(sides.deployed.built_files)
                remarks[:0] = [
                    *([f"Its engine: {built}"] if built else []),
                    f"Its page: {own.out / PAGE}",
                    f"The chance of a wrong winner among {counted(len(entrants), 'candidate')} is at most "
                    "2.5%.",
                ]
                break
        self._tuning = replace(self._tuning, is_finished=True)
        self._tuning.write(options.out)
        return self._tuning, remarks, limit

    def _record(self, candidate: Candidate) -> None:
        self._tuning = self._tuning.having(candidate)
        unvisited = (each for each in self._earlier.values() if each.name != candidate.name)
        self._earlier = {each.name: each for each in unvisited}
        replace(self._tuning, candidates=[*self._tuning.candidates, *self._earlier.values()]).write(
            self._options.out
        )

    def _sides(self, side: Side, options: ValidateOptions) -> Sides:
        return Sides(self._batch_set.path, side, self._reference, options, Remarks())

    def _timed(self, way: Way) -> Iterator[Candidate]:
        """Yield the way at each batch size, unless it turns out not to compute in its precision."""
        spec, most_ms = self._port.model.input, self._options.gates.max_latency_ms
        fixed = spec.shape[:1] if spec and spec.shape[0] else ()
        form = way.precision if is_float32(self._port.model) else "as-it-is"
        for size in dict.fromkeys(self._options.batch_sizes or fixed or way.usual_batch_sizes):
            assert size is not None
            candidate = Candidate(
                name=f"{way.backend.name}-{form}-bs{size}",
                backend=way.backend.name,
                device=str(way.device),
                precision=PRECISIONS[way.precision],
                batch_size=size,
                model=self._port.model.name,
            )
            options = replace(
                self._options,
                backend=way.backend.name,
                device=None if self._port.model.drives_its_device else str(way.device),
                backend_options=way.options(self._options.backend_options),
                batch_sizes=(size,),
                out=self._options.out / CANDIDATES / candidate.name,
            )
            try:
                side = self._side_for(way)
                candidate = replace(candidate, model=side.model.name, model_sha256=side.model.sha256)
                if (timed := self._time(candidate, way, side, options)) is None:
                    note(f"{way.backend.title} does not compute in {candidate.precision} on {way.device}.")
                    return
            except UnusableSamplesError:
                self._verifier.check()  # which lists them all
                raise
            except BinfeedError as error:
                yield replace(candidate, finding=str(error))
                continue
            if most_ms is not None and (timed.latency_ms or 0) > most_ms:
                yield replace(timed, finding=f"a batch takes longer than {most_ms:g} ms")
            else:
                self._setups[timed.name] = side, options
                yield timed

    def _time(self, candidate: Candidate, way: Way, side: Side, options: ValidateOptions) -> Candidate | None:
        earlier = self._earlier.get(candidate.name)
        if earlier and earlier.throughput and earlier.model_sha256 == candidate.model_sha256:
            return earlier
        note(f"Timing {candidate.name}.")
        runner = self._sides(side, options).deployed
        assert isinstance(runner, SessionRunner)
        with ExitStack() as stack, silence():
            runner.open(self._batch_set, stack)
            if not way.is_real(runner.info):
                return None
            runner.examples(self._batch_set)
            speed = runner.speed_alone()
        return replace(
            candidate,
            precision=runner.info.precision,
            throughput=speed.throughput,
            latency_ms=speed.latency_ms.p50,
        )

    def _side_for(self, way: Way) -> Side:
        """Give the model that a way runs. Each file is made once, or fails once."""
        if "onnx" not in way.backend.forms or not self._port.model.has_onnx:
            return self._port
        target: Target = "cpu" if way.device.gpu is None else "tensorrt"
        form = target if way.precision == "int8" else "float"
        if form not in self._files:
            try:
                self._files[form] = self._int8(target) if way.precision == "int8" else self._exported()
            except BinfeedError as error:
                self._files[form] = error
        if isinstance(found := self._files[form], BinfeedError):
            raise found
        return found

    def _exported(self) -> Side:
        if not self._port.model.is_original:
            return self._port
        path = self._copied(self._port.model.onnx_file().files)
        assert path is not None
        return self._side_of(path)

    def _int8(self, target: Target) -> Side:
        assert self._calibration is not None
        source, options = self._exported().model, self._options
        path = options.out / MODELS / f"{Path(source.name).stem}-int8-{target}-{self._tuning.key[:8]}.onnx"
        made = {each.model_sha256 for each in self._earlier.values() if each.model == str(path)}
        if not (path.is_file() and files_sha256([path]) in made):
            note(f"Quantising for {target}.")
            choices = QuantizeOptions(
                calibration=self._calibration.path,
                model_options=ModelOptions(),
                target=target,
                gates=Gates(task=options.task or source.task),
                allow_mismatch=options.allow_mismatch,
                decoding=self._sides(self._port, options).options.decoding,
            )
            quantize(source.name, path, choices)
        return self._side_of(path)

    def _side_of(self, path: Path) -> Side:
        """Open a file that was made from the port, whose outputs mean the same."""
        port = self._port.model
        model = replace(
            find_model(str(path)), task=port.task, class_names=port.class_names, decoder=port.decoder
        )
        return Side(model, ModelOptions())

    def _copied(self, files: Sequence[Path]) -> Path | None:
        """Copy files out of the cache under their names, which hold a hash, and give the first."""
        copies = [self._options.out / MODELS / each.name for each in files]
        for each, copy in zip(files, copies, strict=True):
            with replacing(copy) as draft:
                shutil.copyfile(each, draft)
        return next(iter(copies), None)
