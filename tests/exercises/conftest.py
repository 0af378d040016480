import pytest

from nbgrad.runtime import rules as rulebook
from tests.magics.conftest import notebook  # noqa: F401


@pytest.fixture(autouse=True)
def _no_rules_are_left():
    yield
    rulebook.session.clear()
