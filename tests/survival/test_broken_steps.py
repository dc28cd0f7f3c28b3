"""A step that is broken off raises, leaves the weights and state of a whole step, and is followed by one that works."""

import itertools
import math
import sys

import numpy as np
import pytest
from counting import run_python
from tiers import elements, forget_traces

import hotloop as hl
from hotloop import optim
from hotloop.backends.flight import FLIGHT
from hotloop.runtime.trace import THREAD

OPTIMIZERS = {
    "AdamW": lambda groups: optim.AdamW(groups, lr=0.1),
    "SGD": lambda groups: optim.SGD(groups, lr=0.1, momentum=0.9),
    "RMSprop": lambda groups: optim.RMSprop(groups, lr=0.1),
}


class Training:
    """Two weights, each in a group of its own."""

    def __init__(self, name, has_views=False):
        self.has_views = has_views
        self.weights = [hl.asarray(np.linspace(1, 2, 5) * scale).requires_grad_() for scale in (1, -1)]
        self.optimizer = OPTIMIZERS[name]([{"params": [weight]} for weight in self.weights])

    def backward(self, spoil=lambda x: x):
        self.optimizer.zero_grad()
        self.loss = spoil(math.prod(self.weights)).sum()
        self.loss.backward()
        for weight in self.weights if self.has_views else ():
            weight.grad = weight.grad[::-1]

    def step(self, spoil=lambda x: x):
        self.backward(spoil)
        self.optimizer.step()

    def state(self):
        """As a handler of Ctrl-C would save it."""
        states = self.optimizer.state_dict()["state"].values()
        values = [*self.weights, *(x for state in states for x in state.values())]
        return [elements(x).round(9).tolist() for x in values]

    def outcome(self):
        """The state now, after what was pending is computed, and after one more step."""
        states = [self.state()]
        hl.sync()
        states.append(self.state())
        self.step()
        return repr([*states, self.state()])


def interrupted(action, point):
    """Raise where Python looks for signals: as a function starts, or a built-in returns. Gives how many there were."""
    events = itertools.count()

    def interrupt(frame, event, argument):
        if event in ("call", "c_return") and "hotloop" in frame.f_globals.get("__name__", "") and next(events) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return next(events)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_ctrl_c_anywhere_in_a_step_of_several_groups(name):
    def outcome(point):
        training = Training(name)
        training.step()
        count = interrupted(training.step, point)
        assert hl.is_grad_enabled(), point
        assert not FLIGHT.lock._is_owned() and not THREAD.recorder.lock._is_owned(), point
        return count, training.outcome()

    with hl.mode("compile"):
        outcome(-1)
        (count, done), (_, not_done) = outcome(-1), outcome(0)
        assert done != not_done
        assert [point for point in range(count) if outcome(point)[1] not in (done, not_done)] == []


@pytest.mark.parametrize("mode", ["eager", "auto", "compile"])
# An interruption may fall in a generator that is being closed, where Python can only print it.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_step_that_is_being_derived_interpreted_or_planned(mode):
    def outcome(point):
        training = Training("SGD")
        training.step()
        forget_traces()
        count = interrupted(training.step, point)
        with hl.mode("eager"):
            return count, training.outcome()

    with hl.mode(mode):
        outcome(-1)
        (count, done), (_, not_done) = outcome(-1), outcome(0)
        points = range(1, count, count // 40)
        assert [point for point in points if outcome(point)[1] not in (done, not_done)] == []


def test_ctrl_c_in_a_change_of_grad_mode():
    def block():
        with hl.no_grad():
            pass

    def is_restored(point):
        with hl.enable_grad():
            interrupted(block, point)
            return hl.is_grad_enabled()

    assert [point for point in range(interrupted(block, -1)) if not is_restored(point)] == []


@pytest.mark.parametrize("earlier_calls", [0, 2])
def test_ctrl_c_anywhere_in_a_jitted_function_that_writes(earlier_calls):
    def outcome(point):
        total = hl.asarray(np.zeros(2))

        @hl.jit
        def add(x):
            total[...] = total + x

        for _ in range(earlier_calls):
            add(hl.asarray(np.ones(2)))
        count = interrupted(lambda: add(hl.asarray(np.ones(2))), point)
        add(hl.asarray(np.ones(2)))
        return count, total.sum().item() / 2 - earlier_calls

    outcome(-1)
    assert {outcome(point)[1] for point in range(outcome(-1)[0])} == {1, 2}


SPOILERS = {
    "a bad index": (IndexError, lambda x: hl.take(x, hl.asarray([2]) + 3)),
    "no memory for an intermediate": (MemoryError, lambda x: x * hl.argsort(hl.ones(1 << 50))[1]),
}


@pytest.mark.parametrize("name", SPOILERS)
def test_a_failure_in_the_forward_pass(place, name):
    kind, spoil = SPOILERS[name]
    broken, unbroken = Training("AdamW"), Training("AdamW")
    for _ in range(3):
        broken.step()
        unbroken.step()
        with pytest.raises(kind):
            broken.step(spoil)
    assert broken.outcome() == unbroken.outcome()


@pytest.mark.parametrize(("name", "has_views"), [("AdamW", False), ("RMSprop", False), ("SGD", True)])
def test_a_bad_setting_in_the_last_group(place, name, has_views):
    broken, unbroken = Training(name, has_views), Training(name, has_views)
    for training in (broken, unbroken):
        third = hl.ones(1).requires_grad_()
        training.weights.append(third)
        training.optimizer.add_param_group({"params": [third]})
    broken.step()
    unbroken.step()
    broken.optimizer.param_groups[2]["lr"] = "fast"
    with pytest.raises(ValueError, match="fast"):
        broken.step()
    broken.optimizer.param_groups[2]["lr"] = 0.1
    assert broken.outcome() == unbroken.outcome()


def test_real_signals_and_a_real_shortage_of_memory():
    """Every gradient is -1, so after n whole steps every weight is n."""
    source = """
        import random, resource, signal
        from hotloop import optim

        weights = [hl.asarray(np.zeros((600, 100), np.float32)).requires_grad_() for _ in range(2)]
        optimizer = optim.SGD([{"params": [weight]} for weight in weights], lr=1)

        def step(rows=64):
            x = hl.full((rows, 600), 1 / rows)
            optimizer.zero_grad()
            (-(x @ weights[0] + x @ weights[1]).sum()).backward()
            optimizer.step()

        def steps_taken():
            (count,) = np.unique([weight.numpy() for weight in weights])
            return count

        def check_the_next_step():
            before = steps_taken()
            step()
            assert steps_taken() == before + 1

        step()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(100):
            try:
                while True:
                    # Python drops an interruption that falls in a finalizer, and the user presses again.
                    if not signal.getitimer(signal.ITIMER_REAL)[0]:
                        signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 2e-3))
                    step()
            except KeyboardInterrupt:
                check_the_next_step()

        before = steps_taken()
        resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
        try:
            step(1 << 30)
        except MemoryError:
            print(steps_taken() == before)
        check_the_next_step()
    """
    assert run_python(source, HOTLOOP_MODE="compile", HOTLOOP_NUM_THREADS=2) == ["True"]
