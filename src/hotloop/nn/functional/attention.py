"""Scaled dot-product attention."""

from __future__ import annotations

import math

from hotloop.arrays.conversion import value_of
from hotloop.arrays.tensor import Tensor, wrap
from hotloop.ir.composites import INFINITY, softmax
from hotloop.ir.contraction import matmul
from hotloop.ir.dtypes import int32
from hotloop.ir.elementwise import equal, where
from hotloop.ir.graph import Var, composite
from hotloop.ir.movement import matrix_transpose
from hotloop.ir.reductions import max_
from hotloop.ir.sizes import hints, must_equal
from hotloop.ir.types import Type, broadcast_shapes, broadcasts_to
from hotloop.nn.functional.activations import check_probability, drop
from hotloop.nn.functional.weights import check_one_float_type
from hotloop.random import reserve
from hotloop.runtime.recorder import record


def _attention_type(
    query: Type, key: Type, value: Type, scale: Type, *optional: Type, causal: bool, masked: bool
) -> Type:
    check_one_float_type(query, key, value, *[mask for mask in optional[:masked] if not mask.dtype.is_bool])
    shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) < 2 or not (
        must_equal(query.shape[-1], key.shape[-1]) and must_equal(key.shape[-2], value.shape[-2])
    ):
        raise ValueError(
            f"a query, key and value of shapes {', '.join(str(hints(shape)) for shape in shapes)} do not fit"
        )
    scores = (*broadcast_shapes(query.shape[:-2], key.shape[:-2]), query.shape[-2], key.shape[-2])
    if masked and not broadcasts_to(optional[0].shape, scores):
        raise ValueError(f"a mask of shape {hints(optional[0].shape)} does not fit scores of shape {hints(scores)}")
    return Type(query.dtype, (*broadcast_shapes(scores[:-2], value.shape[:-2]), query.shape[-2], value.shape[-1]))


@composite(_attention_type)
def _attention(query: Var, key: Var, value: Var, scale: Var, *optional: Var, causal: bool, masked: bool) -> Var:
    """`optional` is the mask, if there is one, and then dropout's two numbers, if there is dropout."""
    graph = query.graph

    def additive(allowed: Var) -> Var:
        return where(allowed, graph.constant(0, query.dtype), -INFINITY)

    scores = matmul(query, matrix_transpose(key)) * scale
    if causal:
        scores = scores + additive(graph.iota(scores.shape[-1:], int32) <= graph.iota((scores.shape[-2], 1), int32))
    if masked:
        scores = scores + (additive(optional[0]) if optional[0].dtype.is_bool else optional[0])
        # As in PyTorch, a query that may attend to nothing gives zeros.
        sees_nothing = equal(max_(scores, axis=-1, keepdims=True), -INFINITY)
        weights = where(sees_nothing, 0, softmax(where(sees_nothing, 0, scores), axis=-1))
    else:
        weights = softmax(scores, axis=-1)
    return matmul(drop(weights, *optional[masked:]) if optional[masked:] else weights, value)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """A bool mask says where a query may attend; a float mask is added to the scores."""
    check_probability(dropout_p, "attention")
    values = value_of(query), value_of(key), value_of(value)
    queries, keys = values[0].type.shape, values[1].type.shape
    if scale is None:
        scale = 1 / math.sqrt(max(1, *queries[-1:], 1))
    mask = () if attn_mask is None else (value_of(attn_mask),)
    dropout: tuple[float, ...] = ()
    if dropout_p:
        score_count = math.prod(hints(broadcast_shapes(queries[:-2], keys[:-2])) + queries[-2:-1] + keys[-2:-1])
        dropout = reserve(score_count), float(dropout_p)
    return wrap(record(_attention, (*values, float(scale), *mask, *dropout), (bool(is_causal), bool(mask))))
