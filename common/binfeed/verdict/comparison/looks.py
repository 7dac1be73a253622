"""When a run that may stop early is judged, and how all its verdicts share one risk of being wrong.

The risks add up to that of a single verdict, by Bonferroni's bound, which holds for any task's interval.
"""

import numpy as np

from binfeed.verdict.run import Looks, Run

EARLIEST_MEAN = 1_440
"""The samples that a mean needs to pass early. Student's interval cannot see a rare, large loss in fewer."""

_FIRST_LOOK = 90  # and so the fifth is at 1,440, where a faithful port passes 1 point
_LAST_EARLY_SHARE = 0.75  # of the samples: a later look would save little
_KEPT_FOR_THE_END = 0.5  # of the risk


def plan_looks(samples: int, batch_size: int, seed: int) -> Looks:
    """Plan a look at each doubling of the samples, in whole batches, and one at the end."""
    doublings = (_FIRST_LOOK << step for step in range(samples.bit_length()))
    counts = sorted({-(-count // batch_size) * batch_size for count in doublings})
    return Looks([*(count for count in counts if count <= _LAST_EARLY_SHARE * samples), samples], seed)


def random_order(looks: Looks) -> list[int]:
    """Shuffle the rows. Between two looks they keep the set's order, which archives read fastest."""
    shuffled = np.random.default_rng(looks.seed).permutation(looks.counts[-1])
    return [row for portion in np.split(shuffled, looks.counts[:-1]) for row in sorted(portion.tolist())]


def share_of_look(looks: Looks | None, samples: int) -> float:
    """Give the share of the risk that the verdict on this many samples may take."""
    if looks is None or len(looks.counts) == 1:
        return 1.0
    if samples == looks.counts[-1]:
        return _KEPT_FOR_THE_END
    return (1 - _KEPT_FOR_THE_END) / (len(looks.counts) - 1)


def share_of_risk(*runs: Run) -> float:
    return min(share_of_look(run.looks, run.batch_set.samples) / run.candidates for run in runs)
