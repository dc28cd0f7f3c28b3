"""Runs the samples of PyTorch's `op_db` on accelerated tensors, beside eager: values, gradients, writes and aliasing.

From `tests/`: `python -m torch_programs.op_samples [NAME ...] [--dtype float32] [--mode eager] [--most 20]`.
A name may be a pattern, such as 'linalg.*'.
"""

import argparse
import fnmatch
import functools
import random
import warnings
from collections import Counter
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map
from torch_programs.beside import is_accelerated

import hotloop as hl
from hotloop.torch import accelerate, restore
from hotloop.torch.crossing import is_supported

TRANSLATED, FELL_BACK, RAISED, DIFFERS = "translated", "fell back", "raised", "DIFFERS"
REFUSED, NOTHING_ACCELERATED = "refused by PyTorch", "no accelerated input"
"""Samples with these outcomes say nothing of a translation, and are left out of the shares."""
OTHER_TIES, NEARER = "another order of ties", "nearer to float64"
"""Two ways to differ that are no fault: PyTorch promises no order, or its own 16-bit result is the less exact."""
UNSTABLE = {"topk": 1, "sort": 1, "msort": 1, "argsort": 0}
"""With how many of their results are values, which the order of ties does not change."""
TOLERANCES = {
    torch.float16: 4e-3,
    torch.complex32: 4e-3,
    torch.bfloat16: 3e-2,
    torch.float32: 1e-4,
    torch.complex64: 1e-4,
}
"""Relative to an element's size plus the median size, or plus 1 if that is less. Doubles are held to 1e-9."""
UNINITIALISED = ("empty*", "new_empty*", "resize_*")


def full_name(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def tensors(nested):
    return [x for x in tree_leaves(nested) if isinstance(x, torch.Tensor)]


def copies(sample, convert):
    """The sample's arguments, with a fresh tensor for each of its own."""
    made = {}

    def copy(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) not in made and is_supported(x):
            plain = x.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
            made[id(x)] = convert(plain.requires_grad_(x.requires_grad))
        return made.setdefault(id(x), x.detach().clone().requires_grad_(x.requires_grad))

    return tree_map(copy, (sample.input, sample.args, sample.kwargs), is_leaf=lambda x: isinstance(x, torch.Size))


def frozen(nested):
    return [restore(x.detach()).clone() if isinstance(x, torch.Tensor) else x for x in tree_leaves(nested)]


def gradients(sample, output, leaves, convert):
    """One for each leaf, or None. Cotangents are random, so that no error cancels."""
    flowing = [y for y in tensors(sample.output_process_fn_grad(output)) if y.requires_grad and is_supported(y)]
    if not (flowing and leaves):
        return []
    generator = torch.Generator().manual_seed(1)
    # Real ones are exact in 16 bits, and so the same in every dtype.
    drawn = [torch.randn(y.shape, generator=generator, dtype=y.dtype if y.is_complex() else None) for y in flowing]
    seeds = [convert(x if x.is_complex() else x.bfloat16().to(y.dtype)) for x, y in zip(drawn, flowing, strict=True)]
    return frozen(torch.autograd.grad(flowing, leaves, seeds, allow_unused=True))


def observe(function, sample, convert, seed=0, is_in_place=False, skipped=()):
    """All that a program could see of one call, in lists by name, and how the call ran.

    A later look that raises has the error in the place of its list.
    """
    first, arguments, keywords = given = copies(sample, convert)
    leaves = [x for x in tensors(given) if x.requires_grad]
    first = tree_map(torch.clone, first) if is_in_place else first
    inputs = tensors((first, given))
    seed_pytorch = torch.default_generator.manual_seed
    seed_pytorch(seed)
    before = hl.stats().torch_fallbacks
    # The samples of random ops seed the generator themselves.
    with mock.patch("torch.manual_seed", lambda _: seed_pytorch(seed)):
        output = function(first, *arguments, **keywords)
    route = FELL_BACK if hl.stats().torch_fallbacks > before else TRANSLATED

    def after_a_write():
        with torch.no_grad():
            for x in filter(is_supported, inputs):
                x.copy_(convert(torch.ones(x.shape, dtype=x.dtype)))
        return frozen(output)

    seen = {
        "type": [type(output).__name__ if isinstance(output, tuple | list) else None],
        "results": frozen(output),
        "inputs": frozen(inputs),
        "requires_grad": [y.requires_grad for y in tensors(output)],
    }
    looks = {"gradients": lambda: gradients(sample, output, leaves, convert), "after a write": after_a_write}
    for name, look in looks.items():
        try:
            seen[name] = [] if name in skipped else look()
        except Exception as error:
            seen[name] = error
    return seen, route if any(map(is_accelerated, inputs)) else NOTHING_ACCELERATED


def mismatch(x, y, only_types=False):
    """Why our `x` will not do for PyTorch's `y`, or None."""
    if not (isinstance(x, torch.Tensor) and isinstance(y, torch.Tensor)):
        is_same = type(x) is type(y) and (only_types or x == y or (x != x and y != y))
        return None if is_same else f"{x!r:.60} for {y!r:.60}"
    if (x.dtype, x.shape) != (y.dtype, y.shape):
        return f"{x.dtype} {x.shape} for {y.dtype} {y.shape}"
    if only_types or y.is_meta:
        return None
    x, y, tolerance, scale = x.to_dense(), y.to_dense(), 0, 0
    if y.is_floating_point() or y.is_complex():
        tolerance = TOLERANCES.get(y.dtype, 1e-9)
        x, y = (z.to(torch.complex128 if y.is_complex() else torch.float64) for z in (x, y))
        sizes = y.abs()[y.isfinite() & (y != 0)]
        scale = max(1.0, sizes.median().item()) if sizes.numel() else 1.0
    try:
        torch.testing.assert_close(x, y, rtol=tolerance, atol=tolerance * scale, equal_nan=True)
    except AssertionError as error:
        return " ".join(str(error).split())[:260]
    return None


def difference(ours, theirs, is_arbitrary=lambda name, position: False):
    """The first that is found. Of an item that `is_arbitrary`, only the type counts."""
    for name, expected in theirs.items():
        if len(ours[name]) != len(expected):
            return f"{name}: {len(ours[name])} for {len(expected)}"
        for position, (x, y) in enumerate(zip(ours[name], expected, strict=True)):
            reason = mismatch(x, y)
            if reason and (mismatch(x, y, only_types=True) or not is_arbitrary(name, position)):
                return f"{name}[{position}]: {reason}"
    return None


def is_matter_of_ties(op, sample, ours, theirs):
    if op.name not in UNSTABLE or sample.kwargs.get("stable") or sample.input.unique().numel() == sample.input.numel():
        return False
    return not difference(ours, theirs, lambda name, position: name == "gradients" or position >= UNSTABLE[op.name])


def is_nearer(function, sample, is_in_place, ours, theirs):
    """Whether each 16-bit item that differs is within tolerance of what PyTorch gives in float64."""
    halves = torch.float16, torch.bfloat16

    def widened(x):
        return x.detach().double().requires_grad_(x.requires_grad) if x.dtype in halves else x

    def is_exact(name, position):
        x = ours[name][position]
        return getattr(x, "dtype", None) in halves and not mismatch(x, exact[name][position].to(x.dtype))

    if not any(x.dtype in halves for x in tensors(sample.input)):
        return False
    exact = observe(function, sample, widened, 0, is_in_place)[0]
    return not difference(ours, theirs, is_exact)


def check(op, function, sample, is_in_place):
    """The outcome and its reason."""

    @functools.cache
    def eager(seed):
        return observe(function, sample, lambda x: x, seed, is_in_place)[0]

    try:
        refused = [name for name, found in eager(0).items() if isinstance(found, Exception)]
    except Exception as error:
        return REFUSED, repr(error)[:200]
    theirs = eager(0) | {name: [] for name in refused}
    try:
        ours, route = observe(function, sample, accelerate, 0, is_in_place, refused)
    except Exception as error:
        return RAISED, repr(error)[:200]
    errors = {name: found for name, found in ours.items() if isinstance(found, Exception)}

    def is_arbitrary(name, position):
        """Random draws may be another stream. That excuses only what changes with PyTorch's own seed."""
        if any(fnmatch.fnmatch(op.name, x) for x in UNINITIALISED):
            return True
        return any(mismatch(eager(seed)[name][position], theirs[name][position]) for seed in range(1, 30))

    comparable = {name: x for name, x in theirs.items() if name not in errors}
    if reason := difference(ours, comparable, is_arbitrary):
        if is_matter_of_ties(op, sample, ours, comparable):
            return OTHER_TIES, reason
        return NEARER if is_nearer(function, sample, is_in_place, ours, comparable) else DIFFERS, reason
    return (RAISED, repr(errors)[:200]) if errors else (route, "")


def with_ties(sample):
    """Random floats are never equal, nor zero. Whole numbers often are."""
    for x in tensors((sample.input, sample.args, sample.kwargs)):
        if is_supported(x) and x.is_floating_point():
            x.data = (x.detach() / 4).round()
    return sample


def outcomes(op, dtype, most=None, variants=False, ties=False):
    """For each sample, or a seeded choice of at most so many: the outcome, its reason and the sample."""
    if not op.supports_dtype(dtype, "cpu"):
        return
    tracks = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        # Both would read the source of every frame on the stack, which takes longer than the samples do.
        with (
            mock.patch("torch.testing._internal.common_utils.extract_test_fn", lambda: None),
            mock.patch("torch.manual_seed", torch.default_generator.manual_seed),
        ):
            samples = list(op.sample_inputs("cpu", dtype, requires_grad=tracks))
        if most is not None and len(samples) > most:
            samples = random.Random(0).sample(samples, most)
        samples = [*map(with_ties, samples)] if ties else samples
        functions = [(op.op, False)]
        for method, is_in_place in ((op.method_variant, False), (op.inplace_variant, True)) if variants else ():
            if hasattr(torch.Tensor, name := getattr(method, "__name__", "<none>")):
                functions.append((lambda x, *rest, name=name, **named: getattr(x, name)(*rest, **named), is_in_place))
        found = [(check(op, f, sample, is_in_place), sample) for sample in samples for f, is_in_place in functions]
    yield from ((*outcome, sample) for outcome, sample in found)


def shares(counts):
    """Of the samples that PyTorch accepts and that have an accelerated input."""
    counted = Counter({name: counts[name] for name in (TRANSLATED, FELL_BACK, RAISED, DIFFERS, OTHER_TIES, NEARER)})
    return {name: count / max(1, counted.total()) for name, count in counted.items()}


def report(description, named_subjects, outcomes_of, describe=str, **switches):
    """The command line of each database of samples. `switches` has the help for more keywords of `outcomes_of`."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("names", nargs="*", default=["*"])
    parser.add_argument("--dtype", default="float32", help="several may be joined by commas")
    parser.add_argument("--mode", default="auto")
    parser.add_argument("--most", type=int, help="samples of each")
    for switch, meaning in switches.items():
        parser.add_argument(f"--{switch}", action="store_true", help=meaning)
    options, total = parser.parse_args(), Counter()
    chosen = {switch: getattr(options, switch) for switch in switches}
    torch.set_num_threads(1)
    for name, subject in named_subjects:
        for dtype in options.dtype.split(",") if any(fnmatch.fnmatch(name, x) for x in options.names) else ():
            with hl.mode(options.mode):
                found = list(outcomes_of(subject, getattr(torch, dtype), options.most, **chosen))
            total += (counts := Counter(outcome for outcome, _, _ in found))
            if counts.keys() - {TRANSLATED, REFUSED, NOTHING_ACCELERATED}:
                print(name, dtype, dict(counts), flush=True)
            for outcome, reason, sample in [x for x in found if x[0] in (RAISED, DIFFERS)][:2]:
                print(f"    {outcome}: {reason}\n      {describe(sample)[:300]}")
    print(dict(total), {name: f"{share:.1%}" for name, share in shares(total).items()})
    raise SystemExit(bool(total[DIFFERS]))


if __name__ == "__main__":
    report(
        __doc__,
        [(full_name(op), op) for op in op_db],
        outcomes,
        lambda sample: sample.summary(),
        variants="also the methods, and those that write in place",
        ties="round the floats to a few whole numbers",
    )
