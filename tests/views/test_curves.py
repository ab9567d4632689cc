import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from autopilot.records import Observation
from autopilot.views.curves import BAD, COUNT, FIRST, HIGH, LAST, LOW, Series
from tests.views.records import (
    decision,
    steps,
    summary_of,
)


@settings(max_examples=25)
@given(st.integers(1, 60_000), st.integers(1, 5000), st.integers(1, 1000), st.integers(0, 99))
def test_thinning_keeps_extremes_mean_and_every_nan(length, block, stride, seed):
    random = np.random.default_rng(seed)
    values = random.standard_cauchy(length)
    values[1:][random.random(length - 1) < 0.001] = math.nan
    at = np.arange(length, dtype=float) * stride
    series, block = Series(), max(block, length // 200)
    for first in range(0, length, block):
        series.extend(at[first : first + block], values[first : first + block])
    buckets = series.buckets()
    assert len(series) <= 8192
    assert np.nanmax(buckets[HIGH]) == np.nanmax(values)
    assert np.nanmin(buckets[LOW]) == np.nanmin(values)
    assert buckets[BAD].sum() == np.isnan(values).sum()
    assert series.mean() == pytest.approx(np.nanmean(values))
    assert (buckets[FIRST, 1:] > buckets[LAST, :-1]).all()


def test_steps_around_a_decision_are_not_thinned():
    run = summary_of([*steps(1, 9000), decision(1, 9000), *steps(9001, 40_000)])
    buckets = run.series()["loss"].buckets()
    assert buckets[COUNT].max() > 1
    assert set(range(8960, 9041)) <= set(buckets[FIRST, buckets[COUNT] == 1])


def test_readings_that_share_a_step_stay_bounded():
    asides = (Observation("aside", 5, 0, {"x": float(n)}) for n in range(20_000))
    series = summary_of([decision(1, 5), *asides]).series()["x"]
    assert len(series) <= 8192 and series.last == 19_999
