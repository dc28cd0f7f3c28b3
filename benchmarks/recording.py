"""Measure what it costs to record an op on a trace seen before, beside what it costs PyTorch to run one.

Gradients are tracked. Only the forward calls are timed: Hotloop's flush, and freeing the graph, come after.
"""

import argparse
from collections.abc import Callable, Iterator
from importlib import import_module
from statistics import median
from time import perf_counter
from typing import Any

from benchmarks.contenders import CONTENDERS
from benchmarks.report import table
from benchmarks.workloads import WORKLOADS

LIBRARIES = ["hotloop", "torch"]
WARM_UP = 50
REPEATS = 300
CHAIN_LINKS = 100
# An op is one call by the user. A cell has an index, 2 linear layers, 4 slices, 5 activations, 3 products and 2 sums.
# PyTorch takes its slices with one `chunk`, and is credited with the same count.
CELL_OPS = 17


def cases(name: str) -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """Yield a title, an op count and a forward pass, for the library of this name."""
    library = import_module(name)
    sizes, _, [(sequence, _)] = WORKLOADS["lstm"].generate(steps=1, awkward=False)
    model = import_module(f"benchmarks.contenders.{CONTENDERS[name]}").LSTM(sizes)
    inputs = library.asarray(sequence)
    yield "lstm cell loop", CELL_OPS * sizes.length, lambda: model.unroll(inputs)

    start, scale, shift = (library.asarray(array).requires_grad_() for array in sequence[:3])

    def chain() -> Any:
        x = start
        for _ in range(CHAIN_LINKS):
            x = library.tanh(x * scale + shift)
        return x

    yield "elementwise chain", 3 * CHAIN_LINKS, chain


def time_forward(forward: Callable[[], Any], flush: Callable[[], None]) -> float:
    start = perf_counter()
    result = forward()
    seconds = perf_counter() - start
    flush()
    del result
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recording", description=__doc__)
    parser.add_argument("--only", choices=LIBRARIES, help="measure one library")
    only = parser.parse_args().only
    rows = []
    for name in [only] if only else LIBRARIES:
        flush = import_module(name).sync if name == "hotloop" else lambda: None
        for title, ops, forward in cases(name):
            micros = [time_forward(forward, flush) / ops * 1e6 for _ in range(WARM_UP + REPEATS)][WARM_UP:]
            rows.append([title, name, str(ops), f"{min(micros):.2f}", f"{median(micros):.2f}"])
    print(table(["Case", "Library", "Ops", "Best, µs per op", "Median, µs per op"], sorted(rows)))


if __name__ == "__main__":
    main()
