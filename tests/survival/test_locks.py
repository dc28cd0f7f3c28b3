"""Ctrl-C leaves no lock held, which would stop every other thread for ever."""

from counting import run_python


def test_real_signals_leave_the_lock_free():
    """On CPython 3.14, most of these would leave a plain `RLock` held."""
    source = """
        import signal
        from hotloop.locks import Lock

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        held = 0
        for _ in range(500):
            lock = Lock()
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-4)
                while True:
                    with lock:
                        pass
            except KeyboardInterrupt:
                held += lock._is_owned()
        print(held)
    """
    assert run_python(source) == ["0"]
