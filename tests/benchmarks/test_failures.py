"""A slice of `benchmarks.failures`: the real command, a real death, and the undisturbed bits."""

from benchmarks.failures.cases import Case, run


def test_a_loop_that_is_killed_while_it_saves_ends_with_the_same_bits(tmp_path):
    assert run(Case("loop", 1, "killed_while_saving"), tmp_path) is None
