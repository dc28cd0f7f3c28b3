"""The end of a small step runs while Python goes on, and nothing can tell."""

import contextlib
import copy
import pickle
import sys

import numpy as np
import pytest
from counting import counted, run_python
from models import Classifier, labels, normal, trainer
from tiers import assert_close, elements, forget_traces, leaf, sample, threads

import hotloop as hl
from hotloop.backends.flight import FLIGHT, wait_for_tail


def observations(thread_count, look):
    hl.random.seed(2)
    forget_traces()
    model, seen, in_flight = Classifier(600), [], 0
    step, batch = trainer(model), (normal(900, 8), labels(900))
    with threads(thread_count), hl.mode("compile"):
        for _ in range(25):
            loss = step(*batch)
            in_flight += FLIGHT.finish is not None
            seen.append((loss, elements(look(model.layers[0])).tobytes()))
    assert in_flight == (25 if thread_count > 1 else 0)
    return seen


LOOKS = {
    "nothing": lambda layer: 0,
    "a weight": lambda layer: layer.weight.numpy(),
    "a gradient": lambda layer: layer.bias.grad,
    "a view": lambda layer: layer.weight[-1, -1].item(),
    "a computed value": lambda layer: (layer.weight.grad * 2).max().item(),
    "a snapshot": lambda layer: layer.state_dict()["weight"],
    "a copy": lambda layer: copy.deepcopy(layer).bias,
    "a pickle": lambda layer: pickle.loads(pickle.dumps(layer.weight)),
}


@pytest.mark.parametrize("name", LOOKS)
def test_what_is_read_after_a_step_is_final(name):
    assert observations(2, LOOKS[name]) == observations(3, LOOKS[name]) == observations(1, LOOKS[name])


def test_sync_waits_for_it():
    step = trainer(Classifier(600))
    with threads(2), hl.mode("compile"):
        step(normal(900, 8), labels(900))
        assert FLIGHT.finish is not None
        hl.sync()
        assert FLIGHT.finish is None


def test_a_fork_or_an_exit_waits_for_it():
    source = """
        import os
        from models import Classifier, labels, normal, trainer

        hl.random.seed(0)  # Without a seed, the child would draw other dropout masks.
        model = Classifier(600)
        step = trainer(model)
        for _ in range(5):
            step(normal(900, 8), labels(900))
        child = os.fork()
        step(normal(900, 8), labels(900))
        if child:
            assert os.wait()[1] == 0
        print(model.layers[0].weight.sum().item(), flush=True)
        step(normal(900, 8), labels(900))
    """
    in_child, in_parent = run_python(source, HOTLOOP_NUM_THREADS=2)
    assert in_child == in_parent


class SquareOnNumPy(hl.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.elements = x.numpy()
        return hl.asarray(context.elements**2)

    @staticmethod
    def backward(context, gradient):
        return hl.asarray(2 * context.elements * gradient.numpy())


class Square(hl.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        return 2 * context.saved_tensors[0] * gradient


def square_with_a_read(x):
    x[0, 0].item()
    return x * x


@pytest.mark.parametrize("square", [Square.apply, SquareOnNumPy.apply, square_with_a_read])
def test_the_pieces_of_a_backward_pass_run_while_later_ones_are_recorded(square):
    def gradient(square, thread_count):
        weight, h, in_flight = leaf(sample((200, 200)) / 14), hl.asarray(sample((100, 200))), []
        weight.register_hook(lambda _: in_flight.append(FLIGHT.finish is not None))
        with threads(thread_count), hl.mode("compile"):
            for _ in range(6):
                h = square(hl.tanh(h @ weight))
            h.sum().backward()
        return weight.grad.numpy(), in_flight

    (alone, never), (shared, in_flight) = gradient(square, 1), gradient(square, 2)
    # The last `backward` that reads has waited for the piece before it.
    assert (never, in_flight) == ([False], [square != SquareOnNumPy.apply])
    assert alone.tobytes() == shared.tobytes()
    assert_close(shared, gradient(hl.square, 1)[0])


class Decoder:
    """Many layers on one token, from more weights than the budget for running ahead asks for."""

    def __init__(self, depth, width=256):
        self.weights = [hl.asarray(sample((width, width), "float32", n) / 16) for n in range(depth)]
        self.table = hl.asarray(sample((5, width), "float32"))

    def layers(self, xp, h, weights):
        for weight in weights:
            h = h * 0.5 + xp.tanh((h / xp.sqrt(xp.mean(h * h) + 1)) @ weight.T)
            yield h

    def states(self, token):
        return self.layers(hl, hl.take(self.table, hl.asarray([token]) + 0, axis=0), self.weights)

    def first_piece(self, token):
        """The states that are being computed when this returns, and the one after them, which is pending."""
        hl.sync()
        states = []
        for h in self.states(token):
            states.append(h)
            if FLIGHT.finish is not None:
                return states

    def expected(self, token):
        return list(self.layers(np, self.table.numpy()[[token]], [elements(w) for w in self.weights]))


@pytest.mark.parametrize("thread_count", [1, 3])
def test_the_layers_of_a_decoder_run_while_later_ones_are_recorded(rolling, thread_count):
    decoder = Decoder(130)
    with threads(thread_count), hl.mode("compile"):
        for token in range(5):
            with counted() as change:
                states, in_flight = zip(*[(h, FLIGHT.finish is not None) for h in decoder.states(token)])
            for ours, theirs in zip(states, decoder.expected(token), strict=True):
                assert_close(ours, theirs, 1e-4)
    assert (change.flushes, change.plans_built, change.reference_launches) == (4, 0, 0)
    assert any(in_flight) == (thread_count > 1)


def test_a_result_that_is_still_running_ahead_is_waited_for(rolling):
    decoder = Decoder(130)
    with threads(2), hl.mode("compile"):
        for token in range(5):
            expected = decoder.expected(token)
            *computed, _ = decoder.first_piece(token)
            assert_close(computed[-1], expected[len(computed) - 1], 1e-4)
            assert len(computed) < 50


@contextlib.contextmanager
def interrupted(function, at, handler):
    """Runs the handler once, as a signal would, at the given event of the function."""

    def profile(frame, event, argument):
        if frame.f_code is function.__code__ and event == at:
            sys.setprofile(None)
            handler()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def test_a_piece_that_a_signal_handler_starts_during_a_wait_is_waited_for_too(rolling):
    def finish_and_handle():
        FLIGHT.finish = finish
        finish()
        pieces.append(decoder.first_piece(1))

    decoder, pieces = Decoder(130), []
    expected = decoder.expected(1)
    with threads(2), hl.mode("compile"):
        for _ in range(3):
            pieces.append(decoder.first_piece(0))
            finish, FLIGHT.finish = FLIGHT.finish, finish_and_handle
            wait_for_tail()
            assert_close(pieces[-1][-2].numpy().copy(), expected[len(pieces[-1]) - 2], 1e-4)


def test_a_signal_handler_at_the_start_of_a_flush_reads_final_values(rolling):
    decoder, seen = Decoder(130), []
    with threads(2), hl.mode("compile"):
        for token in range(5):
            expected, states = decoder.expected(token), decoder.first_piece(token)
            doubled = states[-2] * 2
            with interrupted(wait_for_tail, "call", lambda x=doubled: seen.append(x.numpy())):
                hl.sync()
            assert_close(seen[token], expected[len(states) - 2] * 2, 1e-4)


def test_a_bad_index_in_a_piece_that_runs_ahead_loses_only_its_token(rolling):
    decoder = Decoder(130)
    with threads(2), hl.mode("compile"):
        for token in (0, 1, 5, 2):
            with pytest.raises(IndexError) if token == 5 else contextlib.nullcontext():
                *_, last = decoder.states(token)
                assert_close(last.numpy(), decoder.expected(token)[-1], 1e-4)


def test_a_trace_that_tracks_gradients_is_left_whole():
    decoder = Decoder(130)
    decoder.weights[0].requires_grad_()
    with counted() as change:
        *_, last = decoder.states(0)
        last.sum().item()
    assert change.flushes == 1
