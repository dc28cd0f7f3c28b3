"""The pool's size, and its start."""

import itertools
import os
import sys
import threading
import time

import pytest
from tiers import threads

import hotloop as hl
from hotloop.backends.cpu import pool


def test_an_interrupted_start_leaves_no_worker(monkeypatch):
    started, start = [], threading.Thread.start

    def start_and_interrupt(thread):
        start(thread)
        started.append(thread)
        if len(started) == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", start_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        pool.Pool(4)
    for thread in started:
        thread.join(30)
        assert not thread.is_alive()


def test_a_worker_that_moves_keeps_all_its_cores():
    allowed, x = os.sched_getaffinity(0), hl.ones((300, 300))
    with threads(2), hl.mode("compile"):
        (x @ x).numpy()
        (worker,) = pool.current_pool()._workers
        try:
            # The caller visits each core in turn, and so comes to the worker's.
            for core in sorted(allowed)[:4] * 5:
                os.sched_setaffinity(0, {core})
                assert (x @ x).sum().item() == 300**3
        finally:
            os.sched_setaffinity(0, allowed)
        time.sleep(0.1)
        assert os.sched_getaffinity(worker.native_id) == allowed


def test_a_caller_gets_a_pool_wherever_another_thread_closes_it():
    def closing_at(point):
        lines = itertools.count()

        def trace(frame, event, argument):
            is_outside_the_lock = not pool._lock._is_owned()
            if frame.f_globals is vars(pool) and event == "line" and is_outside_the_lock and next(lines) == point:
                pool._close()
            return trace

        sys.settrace(trace)
        try:
            return pool.current_pool()
        finally:
            sys.settrace(None)

    with threads(2):
        assert all(closing_at(point) is not None for point in range(8) for _ in range(2))
