"""Layers beside eager: a seeded part of PyTorch's own samples, autocast, sequences, attention and parametrizations."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, rnn
from torch.testing._internal.common_modules import module_db
from torch_programs import module_samples
from torch_programs.beside import fallbacks, is_accelerated, same_as_eager
from torch_programs.op_samples import DIFFERS, RAISED

import hotloop as hl
from hotloop.torch import accelerate

CLOSE = {"rtol": 1e-4, "atol": 1e-5}


def gradients(module):
    return [p.grad for p in module.parameters()]


@pytest.mark.parametrize("info", random.Random(0).sample(module_db, 40), ids=lambda info: info.name)
def test_pytorchs_samples(info):
    with hl.mode("eager"):
        found = module_samples.outcomes(info, torch.float32, most=3)
    assert found
    assert [x for x in found if x[0] in (RAISED, DIFFERS)] == []


def test_autocast_lowers_products_and_keeps_losses_and_gradients_wide():
    def program(convert):
        model = convert(nn.Sequential(nn.Conv1d(2, 4, 3), nn.Flatten(), nn.LayerNorm(12), nn.Linear(12, 3)))
        x = torch.randn(6, 2, 5)
        with torch.autocast("cpu"):
            logits = model(x)
            loss = nn.functional.cross_entropy(logits, torch.arange(6) % 3)
            with torch.autocast("cpu", enabled=False):
                wide = model(x)
        loss.backward()
        assert [y.dtype for y in (logits, loss, wide)] == [torch.bfloat16, torch.float32, torch.float32]
        return logits, loss, wide, gradients(model)

    with fallbacks(0):
        same_as_eager(program, rtol=2**-6, atol=2**-7)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize("options", [{}, {"num_layers": 2, "bidirectional": True, "proj_size": 2}])
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_lstm(options, is_packed):
    def program(convert):
        model = convert(nn.LSTM(3, 4, batch_first=True, **options))
        x = convert(torch.randn(3, 5, 3, requires_grad=True))
        if is_packed:
            packed, state = model(rnn.pack_padded_sequence(x, [2, 5, 3], batch_first=True, enforce_sorted=False))
            output = rnn.pad_packed_sequence(packed, batch_first=True)[0]
        else:
            output, state = model(x)
        (output.square().sum() + state[1].sum()).backward()
        return output, state, x.grad, gradients(model)

    with fallbacks(0):
        same_as_eager(program, **CLOSE)


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_multihead_attention(is_training, need_weights):
    def program(convert):
        model = convert(nn.MultiheadAttention(8, 2, batch_first=True)).train(is_training)
        x, padding = torch.randn(2, 4, 8), torch.arange(4) >= torch.tensor([[4], [2]])
        with torch.set_grad_enabled(is_training):
            output, weights = model(x, x, x, padding, need_weights, torch.ones(4, 4, dtype=torch.bool).triu(1))
        if is_training:
            output.square().sum().backward()
        return output, weights, gradients(model)

    with fallbacks(0):
        same_as_eager(program, **CLOSE)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_gives_zeros_for_padding_in_inference():
    def program(convert):
        model = convert(nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)).eval()
        with torch.no_grad():
            return model(torch.randn(2, 4, 8), src_key_padding_mask=torch.arange(4) >= torch.tensor([[4], [2]]))

    same_as_eager(program, **CLOSE)


class Symmetric(nn.Module):
    def forward(self, x):
        return x.triu() + x.triu(1).mT


def symmetric(layer):
    return parametrize.register_parametrization(layer, "weight", Symmetric())


@pytest.mark.parametrize(
    ("constrain", "is_first"),
    [
        *[(x, is_first) for x in (parametrizations.weight_norm, symmetric) for is_first in (True, False)],
        (parametrizations.spectral_norm, True),
        (parametrizations.orthogonal, True),
        (nn.utils.spectral_norm, True),
    ],
)
def test_parametrizations(constrain, is_first):
    def program(convert):
        model = convert(constrain(nn.Linear(4, 4))) if is_first else constrain(convert(nn.Linear(4, 4)))
        optimizer, x = torch.optim.SGD(model.parameters(), 0.1), torch.randn(5, 4)
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sin().mean().backward()
            optimizer.step()
        return model.weight, dict(model.state_dict())

    same_as_eager(program, **CLOSE)


@pytest.mark.parametrize(("bins", "low", "high"), [(8, 0, 7), (60, 0, 59), (7, -3, 4), (100, -1, 1)])
def test_counts_in_bins(bins, low, high):
    def program(convert):
        x = torch.cat([torch.arange(-5.0, 70), torch.arange(-200, 200) / 50, torch.tensor([torch.nan, torch.inf])])
        return torch.histc(convert(x), bins=bins, min=low, max=high)

    with fallbacks(0):
        same_as_eager(program)


def test_each_expert_multiplies_its_own_rows():
    def program(convert):
        x, experts = (convert(torch.randn(shape, requires_grad=True)) for shape in [(7, 8), (4, 12, 8)])
        output = nn.functional.grouped_mm(x, experts.mT, offs=torch.tensor([2, 2, 6, 7], dtype=torch.int32))
        output.sin().sum().backward()
        return output, x.grad, experts.grad

    with fallbacks(0):
        same_as_eager(program, **CLOSE)


def test_factors_given_by_name():
    def program(convert):
        x, a, b = (convert(torch.randn(2, 3, 3)) for _ in range(3))
        return x.baddbmm(batch2=b, batch1=a, alpha=2), torch.addmm(x[0], a[0], mat2=b[0])

    with fallbacks(0):
        same_as_eager(program, **CLOSE)


@pytest.mark.parametrize("is_written", [False, True])
def test_memory_that_a_weight_came_from_keeps_its_elements(tmp_path, is_written):
    np.ones((256, 256), np.float32).tofile(tmp_path / "weight")
    storage, layer = torch.UntypedStorage.from_file(str(tmp_path / "weight"), False, 4 << 16), nn.Linear(256, 256)
    mapped = torch.empty(0).set_(storage).view(256, 256)
    if is_written:
        mapped[100] = 2
    # Each weight from safetensors has a slice of the file's storage.
    layer.weight = nn.Parameter(torch.empty(0).set_(storage[:]).view(256, 256))
    assert is_accelerated(accelerate(layer).weight)
    assert layer.weight.sum().item() == mapped.sum() == 256 * (256 + is_written)
