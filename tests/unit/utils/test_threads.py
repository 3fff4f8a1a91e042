"""Tests of `prefetch_results` and `MemoryBudget`."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from camoquant._utils.threads import THREAD_COUNT, MemoryBudget, prefetch_results


def test_prefetch_preserves_the_input_order():
    assert list(prefetch_results(lambda item: time.sleep(item % 3 / 500) or item, range(50))) == list(range(50))


def test_prefetch_consumes_a_bounded_number_of_items():
    items = iter(range(10**9))
    assert next(prefetch_results(str, items)) == "0"
    assert next(items) == 2 * THREAD_COUNT + 1


def test_prefetch_raises_an_error_after_the_preceding_results():
    results = prefetch_results(lambda item: 1 / item, [2, 1, 0, 4])
    assert (next(results), next(results)) == (0.5, 1)
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_memory_budget_is_exceeded_only_by_a_single_oversized_reservation():
    budget, reservations = MemoryBudget(10), []

    def record_reservations(byte_count):
        with budget.reserve_bytes(byte_count):
            reservations.append(byte_count)
            time.sleep(0.002)
            reservation_snapshot = reservations.copy()
            reservations.remove(byte_count)
        return reservation_snapshot

    with ThreadPoolExecutor(6) as pool:
        assert all(
            sum(snapshot) <= 10 or snapshot == [25]
            for snapshot in pool.map(record_reservations, [3, 4, 25, 6, 1, 9] * 5)
        )
