import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from histopick import InputError
from histopick.scores import aji, panoptic_quality
from tools.fixtures import literal

# Tiny maps with few labels, so that ties and empty maps are common.
LABELS = st.sampled_from([0, 0, 1, 2, 7, 256, 3517, 2**40, -1])
PAIRS = st.tuples(st.integers(0, 5), st.integers(1, 6)).flatmap(
    lambda shape: st.tuples(*[arrays(np.int64, shape, elements=LABELS)] * 2)
)


@given(PAIRS)
@settings(max_examples=1000)
def test_scores_equal_their_literal_versions(pair):
    assert aji(*pair) == pytest.approx(literal.aji(*pair), nan_ok=True)
    assert panoptic_quality(*pair) == pytest.approx(literal.panoptic_quality(*pair), nan_ok=True)


@pytest.mark.parametrize(
    ("true", "predicted", "expected_aji", "expected_pq"),
    [
        ([1, 1, 2, 2], [9, 9, 4, 4], 1, 1),
        ([1, 1, 2, 2], [1, 1, 1, 1], 1 / 2, 0),
        ([1, 1, 1, 1], [1, 1, 2, 2], 1 / 3, 0),
        ([1, 1, 1, 0], [1, 1, 0, 0], 2 / 3, 2 / 3),
        ([1, 1], [0, 0], 0, 0),
        ([0, 0], [1.0, 1.0], 0, 0),
        ([0, 0], [0, 0], math.nan, math.nan),
        # Both predictions have an IoU of 1/3; the lower label wins, so its size counts.
        ([1, 1, 1, 0, 0, 0], [1, 2, 2, 2, 2, 2], 1 / (3 + 5), 0),
        ([1, 1, 1, 0, 0, 0], [2, 1, 1, 1, 1, 1], 2 / (6 + 1), 0),
    ],
)
def test_worked_examples(true, predicted, expected_aji, expected_pq):
    assert aji([true], [predicted]) == pytest.approx(expected_aji, nan_ok=True)
    assert panoptic_quality([true], [predicted]) == pytest.approx(expected_pq, nan_ok=True)


def test_bad_input():
    with pytest.raises(InputError, match="differ in shape"):
        aji(np.ones((2, 3), int), np.ones((3, 2), int))
    with pytest.raises(InputError, match="predicted must hold a whole-number label"):
        panoptic_quality([[1]], [[0.7]])
