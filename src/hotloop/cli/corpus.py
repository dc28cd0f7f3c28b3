"""Reads the demo's text, and splits it into a training part and a held-out part."""

from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

MOST_BYTES = 1_000_000
"""About as much as a full run has time to train on."""
FEWEST_BYTES = 1_000
"""The held-out tenth has to fill one of the model's windows."""
PASSAGE_BYTES = 32
"""A repeat that is shorter than this is taken for idiom, such as a closing brace, and stays."""


class UnusableText(Exception):
    """The message is one line for the user."""


@dataclass(frozen=True)
class Corpus:
    name: str
    training: Bytes
    held_out: Bytes


def without_repeats(text: bytes) -> bytes:
    """Drops each line that has come before. A short line must also repeat what leads up to it."""
    first_seen: dict[bytes, bytes] = {}
    end = 0
    for line in text.splitlines(keepends=True):
        end += len(line)
        passage = text[max(0, end - max(len(line), PASSAGE_BYTES)) : end]
        first_seen.setdefault(passage.lstrip(), line)
    return b"".join(first_seen.values())


def _read(path: Path | None) -> tuple[str, bytes]:
    if path is None:
        return "Python's documentation", "\n".join(topics.values()).encode()
    # Quoting escapes any line break or control character in the name.
    name = repr(str(path))
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UnusableText(f"cannot read {name}: {error.strerror}") from error
    if len(text) > MOST_BYTES:
        return f"the first {MOST_BYTES:,} bytes of {name}", text[:MOST_BYTES]
    return name, text


def load(path: Path | None) -> Corpus:
    """The bytes of a file, or else of the documentation that ships with Python."""
    name, text = _read(path)
    if not text:
        raise UnusableText(f"{name} is empty")
    # Python's documentation repeats whole passages under several topics. Left in, they would fall on both sides of
    # the split, and the held-out loss would reward learning by heart.
    distinct = np.frombuffer(without_repeats(text), dtype=np.uint8)
    if len(distinct) < FEWEST_BYTES:
        raise UnusableText(
            f"too little text in {name}: the demo needs {FEWEST_BYTES:,} bytes, not counting repeated lines, "
            f"and found {len(distinct):,}"
        )
    split = len(distinct) * 9 // 10
    return Corpus(name, training=distinct[:split], held_out=distinct[split:])
