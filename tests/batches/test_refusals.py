"""A refusal's type tells a caller which option is the way out."""

from pathlib import Path

import pytest

from binfeed.batches.reader import require_outside_sets
from binfeed.core.errors import BinfeedError, SetExistsError, UnusableSamplesError
from binfeed.core.ownership import ForeignFileError
from tests.support.sets import Samples, write

OUT = Path("set")


def test_a_broken_sample():
    with pytest.raises(UnusableSamplesError, match="--on-error skip"):
        write(OUT, 10, Samples(["c0/9.jpg"]))


def test_another_set():
    write(OUT, 10)
    with pytest.raises(SetExistsError, match="--overwrite"):
        write(OUT, 9)


def test_a_user_s_link_is_left_alone_even_if_it_leads_nowhere():
    OUT.mkdir()
    (OUT / "test_0.bin").symlink_to("nowhere")
    with pytest.raises(ForeignFileError, match=r"test_0\.bin"):
        write(OUT, existing="overwrite")


@pytest.mark.parametrize("name", ["set", "set/new/report", "link/report"])
def test_an_output_in_a_set(name):
    write(OUT)
    Path("link").symlink_to(OUT)
    require_outside_sets(Path("set/../report"), "-o")
    with pytest.raises(BinfeedError, match=f"{name} lies in the batch set .*Give -o "):
        require_outside_sets(Path(name), "-o")


def test_rebatch_stays_out_of_other_sets(run):
    write(OUT)
    write(Path("other"))
    refused = run("rebatch", OUT, "-o", "other/new", "--batch-size", 2, ok=False)
    assert "other/new lies in the batch set" in refused.stderr
    assert not Path("other/new").exists()
