"""Runs the samples of PyTorch's `module_db` through `accelerate`, beside eager: values, gradients and buffers.

From `tests/`: `python -m torch_programs.module_samples [NAME ...] [--dtype float32] [--mode eager] [--most 5]`.
"""

import copy
import random
import warnings

import torch
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map
from torch_programs.beside import plain
from torch_programs.op_samples import DIFFERS, FELL_BACK, RAISED, TRANSLATED, difference, report, tensors

import hotloop as hl
from hotloop.torch import accelerate


def observe(info, sample, is_training, convert, convert_inputs, seed=0):
    """All that a program could see of one forward and backward pass, by name."""
    torch.manual_seed(0)
    construction = copy.deepcopy(sample.constructor_input)
    module = info.module_cls(*construction.args, **construction.kwargs)
    given = sample.forward_input.args, sample.forward_input.kwargs
    dtype = next((x.dtype for x in tensors(given) if x.is_floating_point()), torch.float32)
    module = convert(module.to(dtype).train(is_training))
    # Attention tells whether its query is its key.
    fresh = {id(x): convert_inputs(x.detach().clone().requires_grad_(x.requires_grad)) for x in tensors(given)}
    leaves = [x for x in fresh.values() if x.requires_grad]
    if getattr(module, "inplace", False):
        fresh = {key: x.clone() for key, x in fresh.items()}
    arguments, keywords = tree_map(lambda x: fresh.get(id(x), x), given)
    torch.manual_seed(seed)
    before = hl.stats().torch_fallbacks
    output = module(*arguments, **keywords)
    falls_back = hl.stats().torch_fallbacks > before
    seen = {
        "results": tree_leaves(plain(output)),
        "requires_grad": [y.requires_grad for y in tensors(output)],
        "inputs": plain(list(fresh.values())),
        "state": plain(list(module.state_dict().values())),
    }
    if flowing := [y for y in tensors(output) if y.requires_grad]:
        generator = torch.Generator().manual_seed(1)
        torch.autograd.backward(flowing, [torch.randn(y.shape, generator=generator, dtype=y.dtype) for y in flowing])
        found = [torch.zeros_like(x) if x.grad is None else x.grad for x in (*leaves, *module.parameters())]
        seen["gradients"] = plain(found)
    with torch.no_grad():
        seen["results without gradients"] = tree_leaves(plain(module(*arguments, **keywords)))
    return seen, falls_back


def unchanged(x):
    return x


def check(info, sample, is_training, convert_inputs):
    """The outcome and its reason, or None if PyTorch itself refuses the call."""

    def eager(seed):
        return observe(info, sample, is_training, unchanged, unchanged, seed)[0]

    try:
        theirs = eager(0)
    except Exception:
        return None
    try:
        ours, falls_back = observe(info, sample, is_training, accelerate, convert_inputs)
    except Exception as error:
        return RAISED, repr(error)[:200]
    reason = difference(ours, theirs)
    # Random draws may be another stream.
    if reason is not None and any(difference(eager(seed), theirs) for seed in range(1, 10)):
        reason = difference(ours, theirs, only_types=True)
    return (DIFFERS, reason) if reason else (FELL_BACK if falls_back else TRANSLATED, "")


def outcomes(info, dtype, most=None):
    """For each sample, or a seeded choice of at most so many: the outcome, its reason and a description."""
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        cases = [
            (sample, is_training)
            for is_training in (True, False)
            for sample in info.module_inputs_func(info, "cpu", dtype, requires_grad=True, training=is_training)
            if sample.forward_input is not None
        ]
        if most is not None and len(cases) > most:
            cases = random.Random(0).sample(cases, most)
        for position, (sample, is_training) in enumerate(cases):
            has_weights = any(True for _ in weights_of(info, sample))
            # Programs give plain batches to a model's first layer, and accelerated ones to the others.
            outcome = check(info, sample, is_training, unchanged if has_weights and position % 2 else accelerate)
            if outcome is not None:
                found.append((*outcome, f"{sample.desc} {sample.constructor_input.kwargs} training={is_training}"))
    return found


def weights_of(info, sample):
    return (
        ()
        if info.is_lazy
        else info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).parameters()
    )


if __name__ == "__main__":
    report(__doc__, [(info.module_cls.__name__, info) for info in module_db], outcomes)
