"""Running the `hal` command."""

import json
import sys

from click.testing import CliRunner

from hal.cli.main import main

COMMAND = [sys.executable, "-P", "-m", "hal"]


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def printed(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def reported(*arguments):
    return json.loads(printed(*arguments, "--json"))


def refusal(*arguments, code=1):
    """The command must fail with one line on stderr, and nothing on stdout."""
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (code, ""), result.output
    [line] = result.stderr.splitlines()
    assert line.startswith("hal: ")
    return line
