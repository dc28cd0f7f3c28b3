"""A plugin, `pytest -p without_pytorch`, for Pythons that have no PyTorch: a test that imports it is left out."""

import pytest

REASON = "Skipped: needs PyTorch"


def _leave_out_if_it_imported_pytorch(report, call):
    error = call.excinfo and call.excinfo.value
    while error is not None:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            report.outcome, report.longrepr = "skipped", (report.fspath, 0, REASON)
            break
        error = error.__cause__
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    return _leave_out_if_it_imported_pytorch(report, report.call) if report.failed else report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(call):
    return _leave_out_if_it_imported_pytorch((yield), call)
