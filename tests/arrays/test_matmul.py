"""Matrix products against NumPy, on whole numbers so that every order of summing is exact."""

import numpy as np
import pytest
from arrays.op_table import product_cases
from tiers import Case, assert_close, assert_same, check_cases, sample, threads, whole_numbers

import hotloop as hl

THRESHOLDS = {
    "vectors": [(1, 1, 1), (1, 37, 19), (19, 37, 1), (19, 1, 37), (1, 20_001, 1), (1, 301, 403), (403, 301, 1)],
    "empty": [(0, 3, 4), (3, 0, 4), (3, 4, 0)],
    "thin": [(70, 2, 16), (70, 3, 37), (70, 4, 37), (70, 16, 2), (70, 37, 3), (37, 1001, 2), (2, 2, 19)],
    "tile": [(2, 2, 2), (5, 3, 7), (6, 8, 8), (7, 9, 9), (8, 7, 15), (12, 16, 16), (13, 17, 17), (9, 5, 33)],
    "depth block": [(7, 255, 17), (7, 256, 17), (7, 257, 17), (70, 513, 70)],
    "row block": [(127, 19, 35), (128, 19, 35), (129, 19, 35), (257, 19, 35)],
    "split by depth": [(64, 128, 64), (64, 129, 64), (65, 131, 64), (3, 5001, 5), (100, 201, 40)],
    "split by panels": [(32, 256, 384), (32, 256, 385), (33, 256, 385), (2, 515, 259)],
    "crowded": [(31, 128, 128), (32, 127, 128), (32, 128, 128), (128, 128, 16), (131, 259, 133)],
    "large": [(301, 523, 271)],
}

SHAPES = [
    ((7,), (7,)),
    ((7,), (7, 5)),
    ((5, 7), (7,)),
    ((7,), (3, 7, 5)),
    ((3, 5, 7), (7,)),
    ((3, 5, 7), (7, 9)),
    ((5, 7), (3, 7, 9)),
    ((3, 5, 7), (3, 7, 9)),
    ((3, 1, 7), (3, 7, 9)),
    ((2, 1, 5, 7), (3, 7, 9)),
    ((2, 1, 2, 5, 7), (1, 3, 1, 7, 9)),
    ((0, 5, 7), (0, 7, 9)),
    ((5, 3, 67, 33), (5, 3, 33, 71)),
    ((2, 130, 260), (2, 260, 130)),
]

VIEWS = {
    "strided": lambda xp, a, b: a[0, 0, ::2, ::3] @ b[0, 0, ::3, ::2],
    "reversed": lambda xp, a, b: a[0, 0, ::-1, ::-1] @ b[0, 0, ::-1, ::-1],
    "reversed depth": lambda xp, a, b: a[0, 0, :, ::-1] @ b[0, 0, ::-1],
    "offset": lambda xp, a, b: a[1, 2, 3:, 1:-2] @ b[1, 1, 2:-1, 5:],
    "broadcast rows": lambda xp, a, b: xp.broadcast_to(a[0, 0, :1], (9, 21)) @ xp.broadcast_to(b[0, 0, :1], (21, 21)),
    "broadcast columns": lambda xp, a, b: xp.broadcast_to(a[0, 0, :, :1], (21, 21)) @ b[0, 0],
    "batch transposed": lambda xp, a, b: a.mT @ b.mT,
    "heads": lambda xp, a, b: xp.swapaxes(a, 1, 2) @ xp.swapaxes(b, 1, 2).mT,
    "batch innermost": lambda xp, a, b: a.T @ b.T.mT,
    "reversed batch": lambda xp, a, b: a[::-1] @ b[:, ::-1],
    "with itself": lambda xp, a, b: a[0, 0] @ a[0, 0].T,
    "computed operands": lambda xp, a, b: (a + 1) @ (b * 2),
    "chain": lambda xp, a, b: a[0, 0] @ b[0, 0] @ a[1, 1],
    "sum of many": lambda xp, a, b: sum((a[i, j] @ b[i, j] for i in range(2) for j in range(3)), a[0, 1] @ b[1, 0]),
}


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_sizes_around_a_threshold(tier, name, dtype):
    cases = [case for sizes in THRESHOLDS[name] for case in product_cases(dtype, *sizes)]
    with threads(2):
        check_cases(cases, native=tier == "compile")


@pytest.mark.parametrize("first", [(7, 9, 11), (8, 300, 8), (5, 300, 400), (140, 130, 130)])
def test_a_plan_for_one_size_serves_the_others(first):
    others = [sizes for name in THRESHOLDS if name not in ("vectors", "large") for sizes in THRESHOLDS[name]]
    with hl.mode("compile"), threads(2):
        for sizes in [first, [size + n + 1 for n, size in enumerate(first)], *others]:
            check_cases(product_cases("float32", *sizes), native=True)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_vectors_and_batches(tier, dtype):
    operands = [(whole_numbers(a, dtype), whole_numbers(b, dtype, 1)) for a, b in SHAPES]
    cases = [Case(f"{a.shape} @ {b.shape}", lambda xp, a, b: a @ b, (a, b), signed_zeros=False) for a, b in operands]
    check_cases(cases, native=tier == "compile")


@pytest.mark.parametrize("name", VIEWS)
def test_views(tier, name):
    inputs = whole_numbers((2, 3, 21, 21)), whole_numbers((2, 3, 21, 21), seed=1)
    check_cases([Case(name, VIEWS[name], inputs, signed_zeros=False)], native=tier == "compile")


@pytest.mark.parametrize("sizes", [(7, 9, 19), (9, 300, 7), (5, 300, 401), (131, 259, 133)])
def test_an_addend_of_every_shape(tier, sizes):
    rows, _, columns = sizes
    cases = []
    for shape in [(), (columns,), (rows, 1), (rows, columns)]:
        for case in product_cases("float32", *sizes)[:3]:
            inputs = (*case.inputs, whole_numbers(shape, seed=2))
            function = lambda xp, a, b, c, product=case.function: product(xp, a, b) + c  # noqa: E731
            cases.append(case._replace(name=f"{case.name} + {shape}", function=function, inputs=inputs))
    with threads(2):
        check_cases(cases, native=tier == "compile")


def test_a_right_operand_that_several_products_share(tier):
    b = whole_numbers((131, 133))
    lefts = [whole_numbers((rows, 133), seed=rows) for rows in (1, 3, 40, 130)]
    check_cases([Case(str(a.shape), lambda xp, a, b: a @ b.T, (a, b), signed_zeros=False) for a in lefts])


def test_adding_a_product_to_its_own_operand(tier):
    start = whole_numbers((70, 70))
    x = hl.asarray(start)
    x += x @ x
    assert_same(x, start + start @ start, signed_zeros=False)


def test_nan_and_infinity_stay_in_their_rows_and_columns(tier):
    a, b = whole_numbers((13, 19)), whole_numbers((19, 21), seed=1)
    a[12, 18], a[0, 0], b[18, 20], b[3, 7] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (a[:, :, None] * b).sum(1)
    assert_same(hl.asarray(a) @ b, expected, signed_zeros=False)
    assert_same(hl.asarray(a.T.copy()).T @ hl.asarray(b.T.copy()).T, expected, signed_zeros=False)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_rounding_error_of_a_deep_product(tier, dtype):
    a, b = sample((9, 20_001), dtype), sample((20_001, 5), dtype, 1)
    assert_close(hl.asarray(a) @ b, (a.astype(np.longdouble) @ b.astype(np.longdouble)).astype(dtype))


def test_integers_wrap_around(tier):
    check_cases([case for dtype in ("int8", "uint64") for case in product_cases(dtype, 5, 33, 7, sample)])
