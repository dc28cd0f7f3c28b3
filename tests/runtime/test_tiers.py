"""Which tier runs a trace, and that a steady step does nothing but run."""

import numpy as np
import pytest
from counting import assert_steady, counted, run_python
from models import Classifier, Recurrent, Transformer, labels, normal, trainer

import hotloop as hl
from hotloop import nn


class Residual(nn.Module):
    def __init__(self):
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        u = self.layers(x.requires_grad_())
        (slope,) = hl.autograd.grad(u.sum(), x, create_graph=True)
        (curvature,) = hl.autograd.grad(slope.sum(), x, create_graph=True)
        return ((u * slope - curvature) ** 2).mean()


STEPS = {
    "classifier": (Classifier, lambda: (normal(6, 8), labels(6))),
    "recurrent": (lambda: Recurrent(4, 8), lambda: (normal(7, 3, 4),)),
    "transformer": (Transformer, lambda: (labels(3, 9),)),
    "second order": (Residual, lambda: (normal(300, 1),)),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_steady_step_is_one_native_call_and_nothing_else(name):
    make_model, make_batch = STEPS[name]
    step = trainer(make_model())
    for _ in range(3):
        step(*make_batch())
    with counted() as change:
        for _ in range(5):
            step(*make_batch())
    assert_steady(change)
    assert change.flushes == change.native_calls == 5
    assert not any(run.copied_bytes for run in change.runs)


@pytest.mark.parametrize("name", STEPS)
def test_training_gives_the_same_losses_in_every_mode(name):
    make_model, make_batch = STEPS[name]
    losses = {}
    for mode in ("eager", "auto", "compile"):
        hl.random.seed(3)
        with hl.mode(mode):
            step = trainer(make_model())
            losses[mode] = [step(*make_batch()) for _ in range(6)]
    np.testing.assert_allclose(losses["auto"], losses["eager"], rtol=2e-5)
    np.testing.assert_allclose(losses["compile"], losses["eager"], rtol=2e-5)


TIERS_OF_FOUR_RUNS = """
    x = hl.asarray(np.ones({size}, np.float32))
    for _ in range(4):
        before = hl.stats().native_calls
        assert (x * 2 + 1).sum().item() == 3 * {size}
        print("compiled" if hl.stats().native_calls > before else "reference")
"""


@pytest.mark.parametrize(
    ("size", "mode", "compiled_from"), [(8, "auto", 2), (1 << 22, "auto", 0), (8, "compile", 0), (1 << 22, "eager", 4)]
)
def test_when_a_trace_is_compiled(size, mode, compiled_from):
    tiers = run_python(TIERS_OF_FOUR_RUNS.format(size=size), HOTLOOP_MODE=mode)
    assert tiers == ["reference"] * compiled_from + ["compiled"] * (4 - compiled_from)


def test_eager_mode_runs_each_op_at_once():
    x = normal(3)
    with hl.mode("eager"):
        before = hl.stats().reference_launches
        hl.exp(x)
        assert hl.stats().reference_launches == before + 1


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="'auto', 'eager', 'compile', not 'fast'"), hl.mode("fast"):
        pass


def test_a_result_that_nothing_holds_is_not_computed():
    x = normal(3)
    with counted() as change:
        hl.cos(hl.sin(x))
    assert change.reference_launches == change.native_launches == 0


def test_keeping_one_more_value_builds_one_more_plan_which_then_serves_both():
    x = normal(5, 3)

    def run(keeps):
        inner = hl.expm1(x) * 3
        total, kept = inner.sum(), inner if keeps else None
        del inner
        return total.item(), kept

    with hl.mode("compile"):
        total, _ = run(False)
        with counted() as change:
            results = [run(keeps) for keeps in (True, False, True)]
    assert change.plans_built == 1
    np.testing.assert_allclose(results[2][1], np.expm1(x.numpy()) * 3, rtol=1e-6)
    assert [result[0] for result in results] == [total] * 3


def test_importing_does_not_load_llvm():
    assert run_python("import sys; print('llvmlite' in sys.modules)") == ["False"]
