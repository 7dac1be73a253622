from hypothesis import example, given
from hypothesis import strategies as st
from timm.utils.misc import natural_key as timm_key

from binfeed.core.names import natural_key

PIECES = [*"aAbZ_-. /019\x01éİΣ\udcff", "\N{ARABIC-INDIC DIGIT THREE}", "007", "10", "9" * 30, ".jpg"]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), min_size=2, max_size=30))
@example(["a01/x", "a1/b", "A1/c", "a1", "a", "a 1", "a1/B"])
def test_order_is_timms_with_ties_in_plain_order(paths):
    assert sorted(paths, key=natural_key) == sorted(sorted(paths), key=timm_key)
