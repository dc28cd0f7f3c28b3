"""Programs whose sizes, numbers, branches and loop counts change stay compiled."""

import itertools
import random

import numpy as np
import pytest
from counting import assert_steady, counted, run_python
from models import Classifier, Recursive, Solver, Transformer, labels, normal, trainer
from tiers import assert_close

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import nn, optim
from hotloop.runtime import novelty, single_ops


def test_after_twenty_steps_new_shapes_compile_nothing():
    draw, step = random.Random(0).randint, trainer(Transformer())
    for _ in range(20):
        step(labels(draw(4, 8), draw(8, 64)))
    with counted() as change:
        for _ in range(40):
            step(labels(draw(4, 8), draw(8, 64)))
    assert_steady(change)
    assert change.native_calls == 40


def test_after_twenty_steps_reads_in_a_loop_of_any_length_compile_nothing():
    draw, step = random.Random(0).randint, trainer(Solver())
    for _ in range(20):
        step(normal(4, 8), draw(4, 12))
    with counted() as change:
        for turns in (4, 25, 13, 60):
            step(normal(4, 8), turns)
    assert_steady(change)


def test_a_learning_rate_schedule_compiles_nothing():
    model = Classifier()
    optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    step = trainer(model, optimizer)
    for _ in range(5):
        step(normal(6, 8), labels(6))
    with counted() as change:
        for rate in (0.5, 0, 1, 0.0, np.float32(0.25), 1e-9):
            optimizer.param_groups[0]["lr"] = rate
            step(normal(6, 8), labels(6))
    assert_steady(change)


def test_numbers_indices_and_offsets_compile_nothing():
    table = np.arange(240, dtype=np.float32).reshape(20, 12)
    x = hl.asarray(table)

    def check(n):
        result = x[n] * n + x[n : n + 3].sum(0) * (0.5 * n) - x[2, n % 8 : n % 8 + 4].max()
        np.testing.assert_array_equal(result, table[n] * n + table[n : n + 3].sum(0) * (0.5 * n) - table[2, n % 8 + 3])

    for n in (5, 6, 7):
        check(n)
    with counted() as change:
        for n in range(17):
            check(n)
    assert_steady(change)


def test_only_the_sizes_that_changed_are_widened():
    with hl.mode("compile"), counted() as change:
        for rows in (5, 7, 9):
            assert hl.log1p(abs(normal(rows, 24))).max(axis=1).numpy().shape == (rows,)
    (launch,) = change.runs[-1].plans[0].launches
    assert change.plans_built == 2
    assert launch.steps[0].kernel.columns == 24


def test_sizes_that_were_equal_by_coincidence_may_part():
    with hl.mode("compile"):
        for rows, columns in ((3, 3), (5, 5), (7, 7), (4, 9), (9, 4), (6, 6)):
            x = normal(rows, columns)
            np.testing.assert_allclose((x.T * 2).reshape(-1)[1:], (x.numpy().T * 2).reshape(-1)[1:])


def test_a_marked_axis_needs_only_the_first_plan():
    step = trainer(Transformer(width=20, heads=2))
    for _ in range(3):
        step(hl.mark_dynamic(labels(3, 7), 1))
    with counted() as change:
        for length in (9, 20, 33):
            step(labels(3, length))
    assert_steady(change)


def test_branches_stay_warm():
    model = Classifier()
    step = trainer(model)

    def every_branch():
        for training, frozen, batch in ((True, False, 6), (False, False, 6), (True, True, 6), (True, False, 1)):
            model.train(training).layers[0].requires_grad_(not frozen)
            step(normal(batch, 8), labels(batch))

    for _ in range(6):
        every_branch()
    with counted() as change:
        every_branch()
    assert_steady(change)


def test_accumulating_and_clipping_gradients_stays_compiled():
    model = Classifier()
    optimizer = optim.AdamW(model.parameters())

    def step(micro_batches):
        optimizer.zero_grad()
        for _ in range(micro_batches):
            model(normal(6, 8), labels(6)).backward()
        hl.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()

    for _ in range(5):
        step(3)
    with counted() as change:
        step(3)
        step(11)
    assert_steady(change)


def test_the_optimizer_compiles_after_traces_that_never_repeat():
    shapes, step = random.Random(0), trainer(Recursive())
    for _ in range(4):
        step(normal(12, 8), shapes)
    with counted() as change:
        for _ in range(5):
            step(normal(12, 8), shapes)
    assert (change.native_calls, change.plans_built) == (5, 0)


def test_large_traces_that_never_repeat_are_not_each_planned():
    draw, table = random.Random(0), np.linspace(0, 1, 1 << 18, dtype=np.float32)
    x = hl.asarray(table)

    def total(xp, y, names):
        for name in names:
            y = getattr(xp, name)(y)
        return y.sum().item()

    def check(names):
        assert total(hl, x, names) == pytest.approx(total(np, table, names), rel=1e-4)

    with counted() as change:
        for _ in range(20):
            check(names := draw.choices(["abs", "negative", "tanh"], k=20))
    assert change.plans_built == 8
    for _ in range(2):
        check(names)
    with counted() as change:
        check(names)
    assert_steady(change)


class Supernet(nn.Module):
    """Takes one path through its layers, which the caller chooses."""

    def __init__(self):
        self.choices = nn.ModuleList(nn.Conv2d(8, 8, size, padding=size // 2) for size in (1, 3, 3, 5))

    def forward(self, x, path):
        for choice in path:
            x = x + hl.tanh(F.instance_norm(self.choices[choice](x)))
        return (x * x).mean()


def forms_with_plans():
    return sum(account.compilation is not None for account in single_ops.ACCOUNTS.values())


def test_the_heavy_ops_of_traces_that_never_repeat_get_plans_of_their_own():
    def gradients(mode, batch, path):
        with hl.mode(mode):
            return hl.autograd.grad(model(normal(batch, 8, 20, 20), path), [model.choices[path[0]].weight])[0].numpy()

    def check(batch):
        path = [1, *draw.choices(range(4), k=6)]
        expected = gradients("eager", batch, path)
        with counted() as change:
            assert_close(gradients("auto", batch, path), expected, 1e-4)
        return change

    draw, model = random.Random(0), Supernet()
    early, *_, late = changes = [check(draw.randint(3, 6)) for _ in range(50)]
    assert sum(change.plans_built for change in changes[:5]) == early.native_calls == 0
    assert late.native_calls >= 21
    # One plan for each form serves every batch.
    assert sum(change.plans_built for change in changes) == forms_with_plans() <= 12


def test_the_ops_of_a_trace_that_repeats_get_no_plans_of_their_own():
    step = trainer(Supernet())
    with counted() as change:
        for _ in range(10):
            step(normal(5, 8, 20, 20), [0, 1, 2, 3] * 2)
    assert (change.native_calls, forms_with_plans()) == (8, 0)


class Shuffled(nn.Module):
    """Every order of its layers is the same trace, but gives the optimizer its gradients in other registers."""

    def __init__(self):
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, order):
        for position, activation in zip(order, (hl.tanh, hl.sin, F.gelu, hl.sigmoid)):
            x = activation(self.layers[position](x))
        return (x * x).mean()


def test_a_trace_that_ever_new_steps_follow_is_compiled_apart_from_them():
    def losses(mode):
        hl.random.seed(0)
        step = trainer(Shuffled())
        with hl.mode(mode), counted() as change:
            return [step(normal(5, 8), order) for order in itertools.permutations(range(4))], change

    (expected, _), (found, change) = losses("eager"), losses("auto")
    np.testing.assert_allclose(found, expected, rtol=1e-5)
    # Three whole steps, and then the trace and the update.
    assert change.plans_built == 5
    assert all(run.plans for run in change.runs[-20:])


def test_many_traces_that_each_repeat_a_little_share_one_allowance(monkeypatch):
    def run(names):
        y = x
        for name in names:
            y = getattr(hl, name)(y)
        y.sum().item()

    monkeypatch.setattr(novelty, "_FULL_PURSE", 100_000)
    x, paths = normal(5), list(itertools.product(["abs", "negative"], repeat=6))
    with counted() as change:
        for names in paths * 4:
            run(names)
    assert 5 <= change.plans_built <= 10
    # One that goes on repeating still gets its plan.
    for _ in range(200):
        run(paths[-1])
    with counted() as change:
        run(paths[-1])
    assert_steady(change)


def test_memory_is_flat_over_traces_that_never_repeat():
    early, late = run_python("""
        import gc, random, sys
        from models import Recursive, normal, trainer

        shapes, step, peaks = random.Random(0), trainer(Recursive()), []
        for _ in range(5):
            blocks = []
            for _ in range(1000):
                step(normal(16, 8), shapes)
                blocks.append(sys.getallocatedblocks())
            peaks.append(max(blocks))
        print(peaks[1], peaks[-1])
    """)
    assert int(late) < 1.05 * int(early)


def test_a_loop_that_never_reads_runs_in_flat_memory_on_a_few_plans():
    early, late, plans, error = run_python("""
        import sys

        def diffuse(u, steps):
            blocks = 0
            for _ in range(steps):
                u[1:-1] += 0.25 * (u[:-2] - 2 * u[1:-1] + u[2:])
                blocks = max(blocks, sys.getallocatedblocks()) if _ % 97 == 0 else blocks
            return blocks

        start = np.random.default_rng(0).random(301)
        u = hl.asarray(start)
        print(diffuse(u, 20_000), diffuse(u, 80_000), hl.stats().plans_built)
        diffuse(start, 100_000)
        print(abs(u.numpy() - start).max())
    """)
    assert int(late) < 1.05 * int(early)
    assert int(plans) <= 3
    assert float(error) == 0


def test_inputs_that_only_the_trace_holds_are_bounded():
    chunk, total = np.ones(1 << 22, np.float32), hl.zeros(())
    hl.sync()
    flushes = hl.stats().flushes
    for _ in range(60):
        total = total + hl.asarray(chunk)[0]
    assert hl.stats().flushes - flushes >= 2
    assert total.item() == 60


@pytest.mark.parametrize("mode", ["auto", "compile"])
def test_writing_one_position_of_a_cache_copies_none_of_the_rest(mode):
    cache, expected = hl.zeros((2, 40, 16)), np.zeros((2, 40, 16), np.float32)
    held, addresses = cache[:, :4], []

    def decode(position):
        expected[:, position] = new = normal(2, 16, seed=position)
        cache[:, position] = new
        assert cache[:, : position + 1].max().item() == expected.max()
        addresses.append(cache.numpy().ctypes.data)

    with hl.mode(mode):
        for position in range(2, 8):
            decode(position)
        with counted() as change:
            for position in range(8, 30):
                decode(position)
    assert_steady(change)
    assert len(set(addresses[5:])) == 1
    assert not any(step.is_copy for launch in change.runs[-1].plans[0].launches for step in launch.steps)
    np.testing.assert_array_equal(held, expected[:, :4])
    np.testing.assert_array_equal(cache, expected)


def test_a_snapshot_held_when_the_plan_is_built_costs_one_copy_and_no_more():
    model, buffer = Classifier(), hl.asarray(np.zeros(50, np.float32))
    step, snapshots = trainer(model), (model.state_dict(), buffer.numpy())
    before, addresses = np.array(snapshots[0]["layers.0.weight"]), set()
    with hl.mode("compile"):
        for _ in range(4):
            buffer[3] += 1
            step(normal(6, 8), labels(6))
            addresses.add((model.layers[0].weight.numpy().ctypes.data, buffer.numpy().ctypes.data))
    assert len(addresses) == 1
    assert (buffer[3].item(), snapshots[1][3]) == (4, 0)
    np.testing.assert_array_equal(snapshots[0]["layers.0.weight"], before)


def test_gradients_by_inner_values_give_the_same_trace_every_time():
    weights = [normal(4, 4, seed=seed).requires_grad_() for seed in range(3)]

    def step():
        fast = [w * 1 for w in weights]
        for _ in range(6):
            loss = hl.tanh(fast[0] @ fast[1] @ fast[2]).sum()
            fast = [w - 0.1 * g for w, g in zip(fast, hl.autograd.grad(loss, fast, create_graph=True))]
        return hl.autograd.grad(loss, weights)[0].numpy()

    with counted() as change:
        for _ in range(12):
            step()
    assert len({run.node for run in change.runs[2:]}) == 1


def test_a_trace_that_repeats_is_compiled_after_many_that_did_not():
    w, choices = normal(4, 4).requires_grad_(), np.random.default_rng(0)

    def step(functions):
        x = w
        for function in functions:
            x = function(x @ w)
        (g,) = hl.autograd.grad(x.sum(), w, create_graph=True)
        hl.autograd.grad(g.sum(), w)[0].numpy()

    for _ in range(30):
        step(choices.choice([hl.sin, hl.cos, hl.tanh, hl.erf], 20))
    functions = choices.choice([hl.sin, hl.cos, hl.tanh, hl.erf], 20)
    with counted() as change:
        for _ in range(5):
            step(functions)
    assert change.runs[-1].bindings and change.plans_built == 1
