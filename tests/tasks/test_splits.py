import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from wellcar.base.errors import UserError
from wellcar.tasks.splits import hold_out


def test_each_class_gives_its_share_and_the_seed_decides_which_rows():
    labels = np.repeat([0, 1, 2, 3], [900, 90, 9, 1])
    held = hold_out(1000, seed=0, labels=labels)
    assert np.bincount(labels[held], minlength=4).tolist() == [180, 18, 2, 0]
    assert (held == hold_out(1000, seed=0, labels=labels)).all()
    assert (held != hold_out(1000, seed=1, labels=labels)).any()


@pytest.mark.parametrize(
    ("rows", "fraction", "held"), [(100, None, 20), (50_000, None, 5000), (100, 0.5, 50), (100, 0, 0)]
)
def test_the_size_of_the_validation_set(rows, fraction, held):
    assert hold_out(rows, seed=0, fraction=fraction).sum() == held


keys = st.lists(st.integers(0, 8), min_size=2, max_size=60).filter(lambda keys: len(set(keys)) > 1).map(np.array)


@given(keys, st.floats(0.01, 0.99))
def test_nothing_leaks_across_a_split(keys, fraction):
    late = hold_out(len(keys), seed=0, fraction=fraction, times=keys)
    assert keys[late].min() > keys[~late].max()
    apart = hold_out(len(keys), seed=0, fraction=fraction, groups=keys)
    assert apart.any() and not apart.all() and not set(keys[apart]) & set(keys[~apart])
    assert set(keys[~hold_out(len(keys), seed=0, fraction=fraction, labels=keys)]) == set(keys)


@pytest.mark.parametrize("by", ["times", "groups"])
def test_a_constant_cannot_split(by):
    with pytest.raises(UserError, match="same value"):
        hold_out(5, seed=0, **{by: np.ones(5)})
