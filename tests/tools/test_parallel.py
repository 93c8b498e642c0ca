import threading

import pytest

from torchpose_data.tools.parallel import parallel_map


@pytest.mark.parametrize("items_per_task", [1, 3])
def test_results_are_ordered_and_read_ahead_is_bounded(items_per_task):
    consumed = []
    thread_count = threading.active_count()
    items = (consumed.append(n) or n for n in range(100))
    with parallel_map(lambda n: n * n, items, 4, 5, items_per_task) as results:
        for n, result in zip(range(60), results, strict=False):
            assert result == n * n
            assert consumed[-1] < n + 5 * items_per_task
    assert threading.active_count() == thread_count
