"""Runs the samples of PyTorch's `optim_db` on accelerated parameters, beside eager: weights, gradients and state.

From `tests/`: `python -m torch_programs.optimizer_samples [NAME ...] [--dtype float32] [--mode eager] [--most 5]`.
"""

import copy
import random
import warnings

import torch
from torch.testing._internal.common_optimizers import _get_optim_inputs_including_global_cliquey_kwargs, optim_db
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_programs.beside import plain
from torch_programs.op_samples import DIFFERS, FELL_BACK, RAISED, TRANSLATED, difference, report

import hotloop as hl
from hotloop.torch import accelerate

STEPS = 7
"""RAdam changes its formula at the sixth."""


def observe(info, options, dtype, convert):
    """All that a program could see of a run that resumes halfway from its state, by name."""
    torch.manual_seed(0)
    weights = convert(torch.nn.ParameterList([torch.randn(4, 3, dtype=dtype) for _ in range(3)]))
    optimizer = info.optim_cls(weights, **copy.deepcopy(options))

    def closure():
        """The last weight gets no gradient."""
        optimizer.zero_grad()
        rows = weights
        if info.only_supports_sparse_grads:
            rows = [torch.nn.functional.embedding(torch.randint(4, (4,)), x, sparse=True) for x in weights]
        loss = sum(((x - 1) * (x - 1).conj()).real.mul(scale).sum() for x, scale in zip(rows, scales))
        loss.backward()
        return loss

    before, losses = hl.stats().torch_fallbacks, []
    # Each step of LBFGS is twenty of its own.
    steps = 2 if info.step_requires_closure else STEPS
    for step in range(steps):
        scales = [torch.rand(4, 3).add(0.5).to(dtype.to_real()) for _ in range(2)]
        if step == steps // 2:
            state, optimizer = plain(optimizer.state_dict()), info.optim_cls(weights, **copy.deepcopy(options))
            optimizer.load_state_dict(state)
        losses.append(closure())
        optimizer.step(closure if info.step_requires_closure else None)
    state = optimizer.state_dict()
    seen = {
        "losses": losses,
        "weights": list(weights),
        "names": [sorted(entries) for entries in state["state"].values()],
        "state": [[entries[name] for name in sorted(entries)] for entries in state["state"].values()],
        "groups": state["param_groups"],
    }
    seen["state"] = tree_map_only(float, lambda x: torch.tensor(x, dtype=dtype), seen["state"])
    return {name: tree_leaves(plain(x)) for name, x in seen.items()}, hl.stats().torch_fallbacks > before


def check(info, options, dtype):
    """The outcome and its reason, or None if PyTorch itself refuses the options."""
    try:
        theirs, _ = observe(info, options, dtype, lambda x: x)
    except Exception:
        return None
    try:
        ours, falls_back = observe(info, options, dtype, accelerate)
    except Exception as error:
        return RAISED, repr(error)[:200]
    reason = difference(ours, theirs)
    return (DIFFERS, reason) if reason else (FELL_BACK if falls_back else TRANSLATED, "")


def outcomes(info, dtype, most=None):
    """For each sample that PyTorch takes, or a seeded choice of so many: the outcome, its reason and the options."""
    samples = [x.kwargs for x in _get_optim_inputs_including_global_cliquey_kwargs("cpu", dtype, info)]
    if "foreach" in info.supported_impls:
        samples += [{**x.kwargs, "foreach": True} for x in info.optim_inputs_func("cpu")]
    random.Random(0).shuffle(samples)
    found = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for options in samples:
            if len(found) != most and (outcome := check(info, options, dtype)) is not None:
                found.append((*outcome, options))
    return found


if __name__ == "__main__":
    report(__doc__, [(info.name, info) for info in optim_db], outcomes)
