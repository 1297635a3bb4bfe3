"""The choice between one thread and two, on a simulated clock."""

from types import SimpleNamespace

import pytest

from hybrid_search.learners import compiled_update
from hybrid_search.learners.compiled_update import RETIMING_INTERVAL, ThreadingSelector


@pytest.fixture
def count_split_calls(monkeypatch):
    """Return a function that makes calls which take 1 s on one thread, and counts those on two."""
    clock = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(
        compiled_update, "time", SimpleNamespace(perf_counter=lambda: clock.seconds)
    )

    def simulate_updates(selector, split_seconds, call_count=RETIMING_INTERVAL):
        split_count = 0
        for _ in range(call_count):
            with selector.select_mode() as is_split:
                clock.seconds += split_seconds if is_split else 1
            split_count += is_split
        return split_count

    return simulate_updates


def test_selector_follows_the_faster_mode_as_the_load_changes(count_split_calls):
    selector = ThreadingSelector(can_split=True)
    slow_count, fast_count = 1, RETIMING_INTERVAL - 1
    for split_seconds, expected_count in [(0.6, fast_count), (3, slow_count), (0.6, fast_count)]:
        count_split_calls(selector, split_seconds)
        assert count_split_calls(selector, split_seconds) == expected_count


def test_one_slow_call_does_not_change_the_mode(count_split_calls):
    selector = ThreadingSelector(can_split=True)
    count_split_calls(selector, 0.6)
    count_split_calls(selector, 2, call_count=1)
    assert count_split_calls(selector, 0.6, call_count=10) == 10


def test_selector_without_a_second_thread_never_splits(count_split_calls):
    assert count_split_calls(ThreadingSelector(can_split=False), 0.6) == 0
