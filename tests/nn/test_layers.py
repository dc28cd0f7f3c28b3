"""Each layer against PyTorch's: its `state_dict`, its result and its gradients."""

import numpy as np
import pytest
import torch
from tiers import assert_close, assert_same, check_against_torch, sample

import hotloop as hl
from hotloop import nn

X, Y, LABELS = sample((4, 5, 6), "float32"), sample((4, 5, 6), "float32", 1), sample((4, 6), "uint8").astype(int) % 5
PLAIN = ["ReLU()", "Sigmoid()", "Tanh()", "SiLU()", "LogSigmoid()", "LeakyReLU(0.2)", "ELU(0.5)", "GELU('tanh')"]

TABLE = [
    *[(layer, X) for layer in [*PLAIN, "Softplus(2, 1)", "Softmax(1)", "LogSoftmax(dim=-1)", "Dropout().eval()"]],
    *[(layer, X) for layer in ["Identity(7)", "Flatten()", "Flatten(0, -2)", "Linear(6, 3)", "Linear(6, 1, False)"]],
    ("LayerNorm(6)", X),
    ("LayerNorm((5, 6), 0.1, bias=False)", X),
    ("LayerNorm(6, elementwise_affine=False)", X),
    ("RMSNorm(6)", X),
    ("Embedding(5, 3)", LABELS),
    ("Embedding(5, 3, padding_idx=-1)", LABELS),
    ("Sequential(nn.Linear(6, 7), nn.GELU(), nn.Sequential(nn.LayerNorm(7), nn.Linear(7, 2)))", X),
    ("Sequential(nn.Tanh(), nn.Linear(6, 7), nn.ReLU(), nn.Linear(7, 2))[1:]", X),
    ("MSELoss()", X, Y),
    ("L1Loss(reduction='sum')", X, Y),
    ("BCEWithLogitsLoss(reduction='none')", X, abs(Y) % 1),
    ("NLLLoss(ignore_index=2)", X, LABELS),
    ("CrossEntropyLoss(xp.arange(1.0, 6.0), ignore_index=0, label_smoothing=0.1)", X, LABELS),
]


def both(layer):
    return [eval(f"nn.{layer}", {"nn": library.nn, "xp": library}) for library in (hl, torch)]


@pytest.mark.parametrize("row", TABLE, ids=[row[0] for row in TABLE])
def test_layer(tier, row):
    ours, theirs = both(row[0])
    assert list(ours.state_dict()) == list(theirs.state_dict())
    state = {name: abs(sample(x.shape, "float32", len(name))) for name, x in ours.state_dict().items()}
    ours.load_state_dict(state)
    theirs.load_state_dict({name: torch.tensor(x) for name, x in state.items()})
    check_against_torch(ours, theirs, *row[1:])
    for (name, x), (peer_name, peer) in zip(ours.named_parameters(), theirs.named_parameters(), strict=True):
        assert name == peer_name
        assert_close(x.grad, peer.grad, label=name)


def test_initial_weights(tier):
    linear, embedding, norm = nn.Linear(100, 300), nn.Embedding(300, 100, padding_idx=7), nn.LayerNorm(3)
    for parameter in linear.parameters():
        assert 0.09 < -parameter.min().item() <= 0.1 + 1e-8
        assert 0.09 < parameter.max().item() <= 0.1 + 1e-8
    assert embedding.weight.std().item() == pytest.approx(1, abs=0.02)
    assert not embedding.weight[7].any()
    assert_same(norm.weight, np.ones(3, "float32"))
    assert_same(norm.bias, np.zeros(3, "float32"))


def test_a_layer_does_not_promote(tier):
    x = hl.asarray(X, dtype=hl.float64)
    assert nn.Linear(6, 2, dtype=hl.float64)(x).dtype is hl.float64
    for layer in (nn.Linear(6, 2), nn.LayerNorm(6)):
        with pytest.raises(TypeError, match="astype"):
            layer(x)


def test_dropout_follows_the_training_flag(tier):
    model, x = nn.Sequential(nn.Dropout(0.5)), hl.ones(64)
    assert not model(x).all()
    assert model.eval()(x).all()
    assert not model.train()(x).all()
