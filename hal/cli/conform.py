"""`hal conform`."""

import contextlib
import io
import sys
from typing import Any

import click

from hal.cli.output import json_option, print_json
from hal.testing import run


class _Tally:
    """A pytest plugin that keeps each test's outcome."""

    def __init__(self) -> None:
        self.passed = 0
        #: The reasons, by test.
        self.failed: dict[str, str] = {}
        self.skipped: dict[str, str] = {}

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.failed.setdefault(report.nodeid, report.longreprtext)
        elif report.skipped:
            is_plain = isinstance(report.longrepr, tuple)  # a file, a line and the reason
            self.skipped[report.nodeid] = report.longrepr[2] if is_plain else report.longreprtext
        elif getattr(report, "when", None) == "call":
            self.passed += 1

    pytest_collectreport = pytest_runtest_logreport


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("backend")
@click.argument("pytest_arguments", nargs=-1, type=click.UNPROCESSED)
@json_option
def conform(backend: str, pytest_arguments: tuple[str, ...], as_json: bool) -> None:
    """Run the conformance suite on a backend or a device.

    Further arguments, such as -k or -x, go to pytest, whose exit code this gives.
    """
    if not as_json:
        sys.exit(run(backend, pytest_arguments))
    tally = _Tally()
    with contextlib.redirect_stdout(sys.stderr if sys.stderr.isatty() else io.StringIO()):
        code = run(backend, pytest_arguments, [tally])
    print_json({"backend": backend, "exit_code": code, **vars(tally)})
    sys.exit(code)
