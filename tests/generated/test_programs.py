"""Whole random programs give the oracle's results. HOTLOOP_TEST_PROGRAMS is a count, or a range such as 500:900."""

import os

import pytest
from generated.generator import generate
from generated.programs import shrink

SEEDS = range(*map(int, os.environ.get("HOTLOOP_TEST_PROGRAMS", "100").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_program_agrees_with_the_oracle(seed):
    program = generate(seed)
    try:
        program.check()
    except Exception as error:
        error.add_note(f"To reproduce, run this with tests/ on the path:\n\n{shrink(program)}")
        raise
