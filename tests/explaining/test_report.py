"""`explain` names the cause of each plan, at the user's line."""

import re
import sys
from html.parser import HTMLParser

from models import normal

import hotloop as hl
from hotloop.runtime import events


def here():
    return f"{__file__}:{sys._getframe(1).f_lineno}"


def test_a_changed_size_is_named_with_its_line():
    with hl.explain() as report:
        for length in (31, 31, 31, 51, 70):
            total, line = hl.trunc(normal(2, length)).prod(), here()
            total.item()
    text = str(report)
    assert f"axis 1 of the input to trunc was 31, now 51, at {line}" in text
    assert f"trace 1: 2 ops from {line}" in text
    assert re.search(r"reference tier: 2 runs.*\n.*compiled tier: 3 runs, .* ms each; \d kernels? in \d launch", text)
    assert "plan built because the trace has repeated" in text
    assert "4 bytes of results" in text


def test_a_branch_is_named():
    def run(dtype):
        x = hl.ceil(hl.asarray(normal(3, 3, 3, 3).numpy(), dtype=hl.float64))
        return hl.minimum(x, hl.asarray([1, 2, 3], dtype=dtype)).numpy()

    with hl.mode("compile"), hl.explain() as report:
        run(hl.float32)
        run(hl.int16)
    assert re.search(r"branches from an earlier trace at .*: operand 1 of minimum was float32, now int16", str(report))


def test_a_newly_kept_value_is_named():
    with hl.mode("compile"), hl.explain() as report:
        for keeps in (False, True):
            inner, line = hl.floor(normal(2, 2, 2, 2, 2)), here()
            total, inner = inner.prod(), inner if keeps else None
            total.item()
    assert f"the result of floor at {line} is now kept" in str(report)


def test_recording_looks_at_no_frames_while_it_is_off(monkeypatch):
    with hl.explain():
        pass
    monkeypatch.setattr(events, "sys", None)
    x = normal(3).requires_grad_()
    (x * 2).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


class Tags(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.names, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        self.names.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_keeps_file_names_as_text(tmp_path):
    name = '<script src="x">&é.py'
    with hl.mode("compile"), hl.explain() as report:
        exec(compile("hl.tanh(x @ x).numpy()", name, "exec"), {"hl": hl, "x": normal(9, 9)})
    report.save(tmp_path / "report.html")
    page = Tags((tmp_path / "report.html").read_text("utf-8"))
    assert page.names.count("svg") == 2
    assert "script" not in page.names
    assert page.attributes.isdisjoint({"src", "href"})
    assert all(words in page.text for words in (name, "matmul", "tanh"))


def test_an_empty_report(tmp_path):
    with hl.explain() as report:
        pass
    report.save(tmp_path / "report.html")
    assert str(report) == "nothing ran"
