"""What gates would find, told before a port exists or from a few samples."""

from binfeed.verdict.comparison import gates as gate
from binfeed.verdict.comparison.align import Pairing
from binfeed.verdict.comparison.gates import Gates
from binfeed.verdict.comparison.judge import Judged
from binfeed.verdict.comparison.verdict import gates_in_force
from binfeed.verdict.tasks.figures import PairedDifference


def why_unjudgeable(gates: Gates, pairing: Pairing, judged: Judged) -> str | None:
    """Say why the gates could judge no port whose outputs differ, given the reference paired with itself."""
    own, row = gates_in_force(gates, pairing), judged.row
    main = row.each_output[0]
    if not own.replace_default:
        return "nothing says how far the outputs may differ. Give --task, --max-error or --min-cosine"
    if own.max_drop is not None and row.figure is None:
        return gate.max_drop(own.max_drop, row, pairing)[1]
    if own.min_agreement is not None and main.agreement is None:
        return gate.min_agreement(own.min_agreement, main)[1]
    if own.min_psnr is not None and main.psnr is None:
        return gate.min_psnr(own.min_psnr, main)[1]
    if own.max_class_drop is not None and judged.findings.lost_classes is None:
        return "the outputs are not known to give classes. Give --task if they do"
    return None


def is_out_of_reach(figure: PairedDifference, max_drop: float) -> bool:
    """Whether a difference's interval is too wide to rule the drop out, even if nothing is lost."""
    return figure.interval[1] - figure.difference > max_drop / figure.kind.scale


def should_pass(own: Gates, judged: Judged, samples: int) -> bool | None:
    """Whether the gates in force would pass, if that many `samples` were like these. None: unknown."""
    row, main = judged.row, judged.row.each_output[0]
    figure = row.figure or judged.findings.against_reference
    if own.max_drop is not None and figure:
        margin, expected = own.max_drop / figure.kind.scale, figure.expected_at(samples)
        could_pass = is_out_of_reach(expected, own.max_drop) or expected.verdict_at(margin) == "PASS"
        if figure.difference < -margin or not could_pass:
            return False
    if own.min_agreement is not None and main.agreement and main.agreement.share < own.min_agreement / 100:
        return False
    outcomes = [
        own.min_psnr is not None and gate.min_psnr(own.min_psnr, main)[0],
        own.max_error is not None and gate.max_error(own.max_error, row.each_output, own)[0],
        own.min_cosine is not None and gate.min_cosine(own.min_cosine, row.each_output, own)[0],
    ]
    if "FAIL" in outcomes:
        return False
    return None if own.max_drop is not None and figure is None else True
