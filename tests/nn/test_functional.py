"""The functions behind the layers against PyTorch's, and their derivatives against finite differences."""

import numpy as np
import pytest
import torch
from tiers import assert_close, assert_same, check_against_torch, check_gradients, leaf, natively, sample, threads

import hotloop as hl
import hotloop.nn.functional as F

X, Y, CUBE = sample((6, 19)) * 2, sample((6, 19), seed=1), sample((6, 19, 3))
SCALE, SHIFT = sample(19, seed=2), sample(19, seed=3)
LABELS, WEIGHT = np.array([0, 18, 3, 3, 7, 1]), abs(SCALE) + 0.1
SOME_IGNORED = np.where(LABELS == 3, -100, LABELS)
SHARES = np.exp(Y) / np.exp(Y).sum(1, keepdims=True)
QUERY, KEY, VALUE = sample((2, 3, 5, 4)), sample((2, 3, 7, 4), seed=1), sample((2, 3, 7, 6), seed=2)
ALLOWED = np.tri(5, 7, 1, bool)

ACTIVATIONS = [
    "relu(a)",
    "leaky_relu(a)",
    "leaky_relu(a, 0.3)",
    "elu(a, 0.7)",
    "gelu(a)",
    "gelu(a, approximate='tanh')",
    "silu(a)",
    "softplus(a)",
    "softplus(a, 2.0, 3.0)",
    "logsigmoid(a)",
]
ATTENTION = "scaled_dot_product_attention"

TABLE = [
    *[(call, X) for call in ACTIVATIONS],
    *[(f"{name}(a, {dim})", CUBE) for name in ("softmax", "log_softmax") for dim in (0, 1, -1)],
    ("linear(a, b)", SCALE, Y),
    ("linear(a, b, c)", CUBE, sample((19, 3), seed=1), SHIFT),
    ("embedding(a, b)", LABELS.reshape(2, 3), X.T),
    ("layer_norm(a, (19,))", X),
    ("layer_norm(a, (19,), b, c, 1e-2)", X, SCALE, SHIFT),
    ("layer_norm(a, (19,), None, b)", X, SHIFT),
    ("layer_norm(a, (19, 3), b)", CUBE, CUBE[0]),
    ("rms_norm(a, (19,))", X),
    ("rms_norm(a, (19,), b, 1e-2)", X, SCALE),
    (f"{ATTENTION}(a, b, c)", QUERY, KEY, VALUE),
    (f"{ATTENTION}(a, b, c, is_causal=True, scale=0.3)", QUERY, KEY, VALUE),
    (f"{ATTENTION}(a, b, c, d)", QUERY, KEY, VALUE, ALLOWED),
    (f"{ATTENTION}(a, b, c, d)", QUERY, KEY, VALUE, sample((3, 1, 7))),
    (f"{ATTENTION}(a, b, c)", QUERY, KEY[:, :1], VALUE[:, :1]),
    (f"{ATTENTION}(a, a, a, is_causal=True)", X),
    *[
        (f"{name}(a, b, reduction='{reduction}')", X, target)
        for reduction in ("mean", "sum", "none")
        for name, target in [
            ("mse_loss", Y),
            ("l1_loss", Y),
            ("binary_cross_entropy_with_logits", SHARES),
            ("cross_entropy", LABELS),
            ("nll_loss", SOME_IGNORED),
        ]
    ],
    ("cross_entropy(a, b)", SCALE, np.array(4)),
    ("cross_entropy(a, b)", CUBE, np.stack([LABELS, SOME_IGNORED, LABELS], 1)),
    ("cross_entropy(a, b, ignore_index=3)", X, LABELS),
    ("cross_entropy(a, b + 0, label_smoothing=0.2)", X, SOME_IGNORED),
    ("cross_entropy(a, b, weight)", X, SOME_IGNORED),
    ("cross_entropy(a, b, weight, label_smoothing=0.2)", X, SOME_IGNORED),
    ("cross_entropy(a, b)", X, SHARES),
    ("cross_entropy(a, b, weight, label_smoothing=0.2)", X, SHARES),
    ("nll_loss(a, b, weight)", X, LABELS),
]

EXTREMES = np.array([-800, -100, -20, -0.0, 0, 1.5, 20, 100, 800])
MASKED = np.where(np.tri(6, 19, dtype=bool), X, -np.inf)

EDGES = [
    *[(call, EXTREMES) for call in ACTIVATIONS],
    ("relu(a)", np.array([np.nan, np.inf, -np.inf])),
    ("softmax(a, -1)", MASKED),
    ("softmax(a, -1)", X * 1000),
    ("log_softmax(a, -1)", X * 1000),
    ("softmax(a, -1)", X[:0]),
    ("softmax(a, -1)", X[:, :1]),
    ("cross_entropy(a, b)", MASKED, np.arange(6)),
    ("cross_entropy(a, b)", X, np.full(6, -100)),
    ("cross_entropy(a, b)", X[:0], LABELS[:0]),
    ("binary_cross_entropy_with_logits(a, b, reduction='none')", EXTREMES, np.linspace(0, 1, 9)),
    ("l1_loss(a, b)", X, X),
    ("layer_norm(a, (19,))", np.ones((2, 19))),
    ("linear(a, b, c)", X[:0], Y, SHIFT[:6]),
    ("embedding(a, b, padding_idx=3)", LABELS, X.T),
    ("embedding(a, b, padding_idx=-1)", LABELS.astype(np.int32), X.T),
    (f"{ATTENTION}(a, b, c, d)", QUERY, KEY, VALUE, np.tri(5, 7, -2, bool)),
]

LARGE = [
    ("gelu(a)", sample((401, 263))),
    ("softmax(a, -1)", sample((20_001, 5))),
    ("log_softmax(a, -1)", sample((3, 40_001))),
    ("softmax(a, 0)", sample((401, 263))),
    ("layer_norm(a, (263,), b, c)", sample((401, 263)), sample(263, seed=1), sample(263, seed=2)),
    ("linear(a, b, c)", sample((3, 131, 263)), sample((137, 263), seed=1), sample(137)),
    ("embedding(a, b)", sample((61, 67), "uint8").astype(np.int64), sample((256, 33))),
    ("cross_entropy(a, b)", sample((401, 263)), sample(401, "uint8").astype(np.int64)),
    (f"{ATTENTION}(a, b, c, is_causal=True)", *[sample((3, 2, 67, 17), seed=seed) for seed in range(3)]),
]


def table(rows):
    return pytest.mark.parametrize("row", rows, ids=[row[0] for row in rows])


def caller(library, call):
    """The inputs are a, b, c and d."""

    def function(*inputs):
        weight = library.asarray(WEIGHT, dtype=inputs[0].dtype)
        return eval(f"F.{call}", {"F": library.nn.functional, "weight": weight, **dict(zip("abcd", inputs))})

    return function


def compare(row, dtype):
    call, *inputs = row
    inputs = [np.array(x, dtype if x.dtype.kind == "f" else x.dtype) for x in inputs]
    check_against_torch(caller(hl, call), caller(torch, call), *inputs)


@table(TABLE)
def test_values_and_gradients(tier, row):
    with natively(tier == "compile"):
        compare(row, "float32")


@table(TABLE)
def test_to_second_order(tier, row):
    call, *inputs = row

    def function(*floats):
        remaining = iter(floats)
        return caller(hl, call)(*[next(remaining) if x.dtype.kind == "f" else hl.asarray(x) for x in inputs])

    check_gradients(function, *[x for x in inputs if x.dtype.kind == "f"])


@table(EDGES)
def test_kinks_and_extremes(tier, row):
    compare(row, "float64")


@table(LARGE)
def test_large_odd_sizes(tier, row):
    with threads(2):
        compare(row, "float32")


def test_float16(tier):
    rounded = [(call, [x.astype("float16") if x.dtype.kind == "f" else x for x in inputs]) for call, *inputs in TABLE]
    results = [caller(hl, call)(*map(hl.asarray, inputs)) for call, inputs in rounded]
    for (call, inputs), result in zip(rounded, results):
        peers = [torch.tensor(x, dtype=torch.float64 if x.dtype.kind == "f" else None) for x in inputs]
        assert_close(result, caller(torch, call)(*peers).half(), label=call)


@pytest.mark.parametrize("p", [0.1, 0.5])
def test_dropout_scales_what_it_keeps(tier, p):
    dropped = F.dropout(hl.ones(40_001), p).numpy()
    assert_close(np.unique(dropped), np.float32([0, 1 / (1 - p)]))
    assert abs((dropped == 0).mean() - p) < 0.01


def test_dropout_of_all_or_nothing(tier):
    x = leaf(X)
    assert_same(F.dropout(x, 0), X)
    assert_same(F.dropout(x, 0.5, training=False), X)
    dropped = F.dropout(x, 1)
    dropped.sum().backward()
    assert not dropped.any()
    assert not x.grad.any()


@pytest.mark.parametrize("call", ["dropout(a, 0.3)", f"{ATTENTION}(a, a, a, dropout_p=0.3)"])
def test_derivatives_under_one_dropout_mask(tier, call):
    def function(x):
        hl.random.seed(1)
        return caller(hl, call)(x)

    check_gradients(function, Y / 4)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        ("linear(a, a.T)", ValueError, r"linear: .*\(6, 19\).*\(19, 6\)"),
        ("linear(a, a.astype('float32'))", TypeError, "linear: .*astype"),
        ("linear(a, a, a[0])", ValueError, "bias"),
        ("layer_norm(a, (6,))", ValueError, r"\(6, 19\)"),
        ("softmax(b, 0)", TypeError, "softmax: .*int64"),
        ("gelu(a, 'fast')", ValueError, "approximate"),
        ("dropout(a, 1.5)", ValueError, "probability"),
        ("mse_loss(a[:, :1], a[:, 0])", ValueError, r"\(6, 1\).*\(6,\)"),
        ("mse_loss(a, a, reduction='total')", ValueError, "reduction"),
        ("cross_entropy(a, b[:5])", ValueError, r"\(5,\)"),
        ("cross_entropy(a[:, :18], b)", IndexError, "18 is out of range"),
        ("cross_entropy(a, b - 1).item()", IndexError, "cross_entropy"),
        ("embedding(b, a)", IndexError, "embedding: index 18"),
        (f"{ATTENTION}(a, a.T, a)", ValueError, "do not fit"),
    ],
)
def test_mistake(tier, call, kind, message):
    with pytest.raises(kind, match=message):
        caller(hl, call)(hl.asarray(X), hl.asarray(LABELS))
