"""The forms of saved program that tests/models/test_kinds.py has no time for."""

import pytest

from tests.models import test_kinds
from tests.models.test_kinds import net, passes  # noqa: F401


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", ["dynamic pt2", "script"])
def test_a_saved_program(net, passes, form):  # noqa: F811
    test_kinds.test_a_saved_program(net, passes, form)
