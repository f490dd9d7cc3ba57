import time

import pytest

from wellcar.tasks.tabular.spool import in_threads


def test_results_keep_their_order_and_few_items_are_read_ahead():
    read = []
    results = in_threads(
        lambda item: time.sleep(0.02 * (item % 2 == 0)) or item, (read.append(n) or n for n in range(20))
    )
    for expected in range(20):
        assert next(results) == expected
        assert len(read) <= expected + 5


@pytest.mark.parametrize(("bad", "error"), [(1, KeyError), (None, OSError)])
def test_a_fault_in_an_earlier_item_comes_before_the_reader_s(bad, error):
    def items():
        yield from (0, 1)
        raise OSError

    def work(item):
        time.sleep(0.02)
        if item == bad:
            raise KeyError

    with pytest.raises(error):
        list(in_threads(work, items()))
