"""float16's real answers, for a backend whose device would compute a float16 graph in a wider type."""

from collections.abc import Sequence
from dataclasses import replace

from binfeed.core.errors import BinfeedError
from binfeed.runtime.backends.session import Arrays, Session
from binfeed.runtime.backends.timing import Speed
from binfeed.runtime.models.onnx import OnnxFile


class Float16OverflowError(BinfeedError):
    """A node's result is beyond float16's range."""


class EmulatedFloat16(Session):
    """Answers from the graph with every tensor rounded, and times `plain`, the backend's own session."""

    def __init__(self, plain: Session, file: OnnxFile) -> None:
        from binfeed.runtime.models.fp16_emulation import RoundingSession
        from binfeed.runtime.models.graph import load_model

        self._plain, self._rounding = plain, RoundingSession(load_model(file), plain.model_name)
        self._checked: set[object] = set()
        self.model_name, self.model_bytes, self.input = plain.model_name, plain.model_bytes, plain.input
        self.further_inputs = plain.further_inputs
        stored = file.narrow_type or file.float_type
        others = "" if stored in (None, "float16") else f"{stored} and "
        self.info = replace(plain.info, precision=f"{others}float16 (emulated)", emulated=True)
        self.notes, self.warnings, self.output_choice = plain.notes, plain.warnings, plain.output_choice
        self.note(
            f"{plain.info.name} does not compute in float16 on {plain.info.device}, so it is emulated: the "
            "outputs come from ONNX Runtime, with every tensor rounded between nodes."
        )
        self.warn("The speed is not float16's, since float16 is emulated here.")

    def run(self, inputs: Arrays) -> Arrays:
        batch = inputs[self.input.name]
        if (kind := (batch.shape, batch.dtype)) not in self._checked:
            self._plain.run(inputs)  # which checks the batch, and settles the outputs
            self._checked.add(kind)
        assert self.output_choice is not None
        outputs, overflows = self._rounding.run(inputs, self.output_choice.names)
        if overflows:
            raise Float16OverflowError(
                f"{self.model_name}: {overflows[0]}. Run binfeed compare-layers on the float32 model, with "
                "--precision fp16 and these batches, for the nodes to give to --keep-float."
            )
        return self.output_choice.pick(outputs, len(batch))

    def for_timing(self) -> Session:
        return self._plain

    def measure_speed(self, batches: Sequence[Arrays], budget_s: float) -> Speed:
        return self._plain.measure_speed(batches, budget_s)


def with_real_float16(session: Session, file: OnnxFile) -> Session:
    """Give `session`, which runs `file` on a device without float16, or its emulation if that matters."""
    return EmulatedFloat16(session, file) if file.uses_float16 else session
