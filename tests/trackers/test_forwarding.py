"""The names and the rows that trackers receive, and the test of a service's reachability."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from hybrid_search.trackers import connectivity
from hybrid_search.trackers.metric_names import get_tracker_name
from hybrid_search.trackers.rate_limit import RateLimiter, limit_row_count

SECONDS_PER_YEAR = 365 * 24 * 3600


@pytest.mark.parametrize(
    ("metric", "expected"),
    [
        ("eval_return", "eval/return"),
        ("train_return", "train/return"),
        ("eval_info/cost_sum", "eval/info/cost_sum"),
        ("final_info/cost", "eval/final_info/cost"),
        ("untrained_return", "eval/untrained_return"),
        ("value_loss", "train/value_loss"),
        ("env_steps", "env_steps"),
        ("elite/size", "elite/size"),
    ],
)
def test_metric_is_grouped(metric, expected):
    assert get_tracker_name(metric) == expected


def test_run_of_a_year_sends_fewer_than_100_000_rows():
    # Far more rows than the limit at every age, with an evaluation in every other one.
    iterations = np.unique(np.geomspace(1, 8 * SECONDS_PER_YEAR, 400_000).astype(int)).tolist()
    rows = [{"iteration": iteration, "seconds": iteration / 8} for iteration in iterations]
    for row in rows[::2]:
        row["eval_return"] = 0.0
    selected_rows = limit_row_count(rows)
    assert len(selected_rows) < 100_000 < len(rows)
    assert selected_rows[:1000] == rows[:1000]
    assert selected_rows[-1] is rows[-1]
    selected_seconds = np.array([row["seconds"] for row in selected_rows[1000:]])
    assert (selected_seconds[1:] / selected_seconds[:-1]).max() < 1.005


def test_infrequent_evaluations_are_all_sent():
    limiter = RateLimiter()
    for iteration in range(1, 20_001):
        row = {"iteration": iteration, "seconds": iteration / 1e4}
        if iteration % 50:
            limiter.select_row(row)
        else:
            assert limiter.select_row(row | {"eval_return": 0.0})


@pytest.fixture
def isolated_connectivity(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(connectivity, "_failure_times", {})


@pytest.mark.usefixtures("isolated_connectivity")
def test_server_that_answers_with_an_error_is_reachable():
    with HTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        assert connectivity.is_reachable(f"http://127.0.0.1:{server.server_port}", {})


@pytest.mark.usefixtures("isolated_connectivity")
@pytest.mark.parametrize("is_listening", [False, True])
def test_refusing_or_silent_server_is_unreachable_and_not_asked_again(is_listening, monkeypatch):
    monkeypatch.setattr(connectivity, "_TIMEOUT_SECONDS", 0.2)
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        if is_listening:
            server.listen()
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        assert not connectivity.is_reachable(url, {})
    monkeypatch.setattr(connectivity, "_send_request", lambda *_: True)
    assert not connectivity.is_reachable(url, {})
