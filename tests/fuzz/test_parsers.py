"""Mutated input gets a parser's documented error: never a traceback, a hang or a spike of memory."""

import pytest

from tests.support.mutation import fuzz
from tests.support.parsers import PARSERS
from tests.support.soak import times


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("make", PARSERS)
def test_mutated_input(make, tmp_path):
    parser = make(tmp_path)
    fuzz(parser.read, parser.samples, times(30, 1000), tmp_path, parser.errors)
