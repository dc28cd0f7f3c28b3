"""`nn.quantize`."""

import copy
import pickle

import numpy as np
import pytest
from tiers import assert_close, assert_same, sample

import hotloop as hl
import hotloop.nn.functional as F
from hotloop import nn, optim


def tied_model(width=40):
    model = nn.Sequential(nn.Embedding(50, width), nn.Linear(width, width), nn.LayerNorm(width), nn.Linear(width, 50))
    model[3].weight = model[0].weight
    return model


@pytest.mark.parametrize(("bits", "bound"), [(8, 0.007), (4, 0.1)])
@pytest.mark.parametrize("size", [1e-30, 1, 1e30])
def test_the_error_is_that_of_the_bits_at_any_scale(tier, bits, bound, size):
    w = sample((9, 75)) * size
    w[3] = 0
    found = nn.QuantizedWeight(hl.asarray(w), bits).dequantize().numpy()
    assert np.linalg.norm(found - w) < bound * np.linalg.norm(w)
    assert not found[3].any()


@pytest.mark.parametrize("dtype", [hl.float32, hl.bfloat16, hl.float64], ids=str)
@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.on_opencl
def test_layers_compute_with_the_dequantized_weights(tier, bits, dtype):
    model, tokens = nn.quantize(tied_model().to(dtype), bits), hl.asarray([[3, 49], [0, 3]])
    assert model[3].weight is model[0].weight
    assert [name for name, _ in model.named_parameters()] == ["1.bias", "2.weight", "2.bias", "3.bias"]
    assert_same(x := model[0](tokens), model[0].weight.dequantize()[tokens])
    assert_same(model[0].weight[3:5], model[0].weight.T.T[3:5])
    assert_close(model[1](x), F.linear(x, model[1].weight.dequantize(), model[1].bias), 0.02 * dtype.is_half)


@pytest.mark.parametrize("bits", [8, 4])
def test_it_saves_and_loads_bit_for_bit(bits, tmp_path):
    model, tokens = nn.quantize(tied_model(), bits), hl.arange(50)
    hl.save(model.state_dict(), tmp_path / "model")
    loaded = nn.quantize(tied_model(), bits)
    loaded.load_state_dict(hl.load(tmp_path / "model"))
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(model).to(hl.float16)):
        assert twin[3].weight is twin[0].weight
        assert_same(twin[1].weight.codes, model[1].weight.codes)
        assert_same(twin[1].weight.scales, model[1].weight.scales)
    with hl.mode("eager"):
        assert_same(loaded(tokens), model(tokens))
    with pytest.raises(RuntimeError, match="codes has shape"):
        nn.quantize(tied_model(), 12 - bits).load_state_dict(model.state_dict())


def test_low_rank_adapters_train_through_it(place):
    first, second = (nn.quantize(nn.Linear(32, 32, bias=False), 4) for _ in range(2))
    down, up = nn.Parameter(hl.random.normal((32, 2)) / 4), nn.Parameter(hl.zeros((2, 32)))
    x, optimizer = hl.random.normal((64, 32)), optim.Adam([down, up], lr=0.05)
    target = second(first(x) + x[:, :1] * x[0])
    losses = []
    for _ in range(150):
        optimizer.zero_grad()
        (loss := F.mse_loss(second(first(x) + x @ down @ up), target)).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 100


def test_indexing_and_numpy_decode_each_row_once(monkeypatch):
    weight, counts, decode = nn.QuantizedWeight(hl.random.normal((50, 40)), 4), [], nn.QuantizedWeight._decoded
    whole = weight.dequantize().numpy()
    monkeypatch.setattr(
        nn.QuantizedWeight, "_decoded", lambda w, *parts: counts.append(len(parts[0])) or decode(w, *parts)
    )
    assert_same(weight[-2], whole[-2])
    assert_same(weight[hl.asarray([[3, -1, 3]])], whole[[[3, -1, 3]]])
    assert_same(np.asarray(weight), whole)
    assert counts == [1, 3, 50]
    assert len(list(weight)) == 50


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("dtype", [hl.float16, hl.bfloat16, hl.float32], ids=str)
def test_the_largest_weights_stay_finite(tier, bits, dtype):
    largest = hl.finfo(dtype).max
    weight = hl.asarray(np.linspace(0.9, 1, 64)[:, None] * np.linspace(-1, 1, 32) * largest, dtype=dtype)
    error = nn.QuantizedWeight(weight, bits).dequantize().astype(hl.float64) - weight.astype(hl.float64)
    assert abs(error).max().item() <= 2.3 * largest / 2**bits


def test_a_transformer_layer():
    layer, x = nn.TransformerEncoderLayer(64, 4, 128).eval(), hl.random.normal((5, 2, 64))
    assert_close(nn.quantize(copy.deepcopy(layer))(x), layer(x), 0.02)


def test_a_weight_that_another_kind_of_module_shares_is_left():
    model = tied_model()
    model.table = model[0].weight
    assert nn.quantize(model)[0].weight is model.table
    assert isinstance(model[1].weight, nn.QuantizedWeight)


def test_bad_input_changes_nothing():
    model = tied_model()
    with pytest.raises(ValueError, match="8 or 4"):
        nn.quantize(model, 3)
    with hl.no_grad():
        model[1].weight[0, 0] = np.nan
    with pytest.raises(ValueError, match="not finite"):
        nn.quantize(model)
    assert isinstance(model[0].weight, nn.Parameter)
    layer = nn.quantize(nn.Linear(40, 3))
    with pytest.raises(ValueError, match="quantized already"):
        nn.quantize(layer, 4)
    with pytest.raises(ValueError, match="cannot go with a weight"):
        layer(hl.ones(41))
    with pytest.raises(ValueError, match="read-only"):
        layer.weight[:1][...] = 0
    with pytest.raises(IndexError, match="embedding"):
        F.embedding(hl.asarray([3]), layer.weight).numpy()


def test_a_state_of_another_width_is_refused_though_its_groups_fit():
    narrow, wide = (nn.quantize(nn.Sequential(nn.Linear(width, 3))) for width in (40, 50))
    with pytest.raises(RuntimeError, match="columns"):
        wide.load_state_dict(narrow.state_dict())
