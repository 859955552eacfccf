"""The comparison that most tests rest on can fail."""

import numpy as np
import pytest
from helpers import assert_close


@pytest.mark.parametrize("large", [1, 20, 70])
def test_large_values_do_not_hide_a_fault_in_the_others(large):
    expected = np.random.default_rng(0).normal(size=100)
    expected[:large] = -1e9
    assert_close(expected.astype("f4"), expected)
    wrong = expected.copy()
    wrong[-1] += 1e-3
    with pytest.raises(AssertionError):
        assert_close(wrong, expected)


@pytest.mark.parametrize(("got", "expected"), [(np.nan, 1), (1, np.nan), (1e30, np.inf), (-np.inf, np.inf)])
def test_what_is_not_finite_must_match(got, expected):
    assert_close([expected, 2.0], [expected, 2.0])
    with pytest.raises(AssertionError):
        assert_close([got, 2.0], [expected, 2.0])
