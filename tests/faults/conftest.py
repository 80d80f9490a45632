from contextlib import closing

import pytest

from tests.support.drill import Drill


@pytest.fixture
def drill(node):
    with closing(Drill(node)) as made:
        yield made
