"""The statistics of `eval`, against values worked out by hand."""

import math

import numpy as np
import pytest
from pytest import approx

from robolearn.tools.evaluate import adapted, confidence_interval, distance


def test_parameter_noise_adapts():
    measured = distance([np.zeros(2)], [np.array([0.3, 0.4])])
    assert measured == approx(0.353553, abs=1e-6)
    assert adapted(0.1, measured, 0.2) == approx(0.099010, abs=1e-6)
    assert adapted(0.1, 0.1, 0.2) == approx(0.101)


@pytest.mark.parametrize(("count", "critical"), [(2, 12.706), (10, 2.262), (1000, 1.962)])
def test_the_confidence_interval_is_students(count, critical):
    returns = [4.0, 6.0] * (count // 2)
    reach = critical / math.sqrt(count - 1)
    assert confidence_interval(returns) == approx((5 - reach, 5 + reach), abs=1e-3 * reach)
    assert confidence_interval([1.0]) is None
