"""The demo's text is read within bounds, and its held-out part is really held out."""

import numpy as np
import pytest

from hotloop.cli import corpus

FIRST = b"A first line that is long enough to be a passage.\n"
SECOND = b"A second one, which is not like the first at all.\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (FIRST + SECOND + FIRST, FIRST + SECOND),
        (FIRST + b"    " + FIRST, FIRST),
        (FIRST + b"end\n\n" + SECOND + FIRST + b"end\n\n", FIRST + b"end\n\n" + SECOND),
        (FIRST + b"}\n\n" + SECOND + b"}\n\n", FIRST + b"}\n\n" + SECOND + b"}\n\n"),
    ],
    ids=["line", "indented", "paragraph", "idiom"],
)
@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
def test_repeated_passages_are_dropped(text, expected, newline):
    assert corpus.without_repeats(text.replace(b"\n", newline)) == expected.replace(b"\n", newline)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_repeats_are_dropped_from_wide_text(encoding):
    text = (SECOND + FIRST * 10).decode().encode(encoding)
    assert corpus.without_repeats(text).decode(encoding) == (SECOND + FIRST).decode()


def test_held_out_documentation_is_not_in_the_training_part():
    text, length = corpus.load(None), 64
    training, held_out = text.training.tobytes(), text.held_out.tobytes()
    passages = {held_out[start : start + length] for start in range(len(held_out) - length)}
    leaked = passages.intersection(training[start : start + length] for start in range(len(training) - length))
    assert len(leaked) < 0.02 * len(passages)


def test_only_the_start_of_a_huge_file_is_read(tmp_path):
    path = tmp_path / "huge"
    path.write_bytes(np.random.default_rng(0).bytes(3 * corpus.MOST_BYTES))
    text = corpus.load(path)
    assert len(text.training) + len(text.held_out) == corpus.MOST_BYTES
    assert "the first 1,000,000 bytes" in text.name
