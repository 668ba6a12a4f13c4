"""Running the suite under pytest, apart from the settings of whatever project is around it."""

import os
from collections.abc import Sequence
from pathlib import Path

from hal.opening import open as open_device


def run(
    backend: str, pytest_arguments: Sequence[str] = (), pytest_plugins: Sequence[object] = ()
) -> int:
    """Run the conformance suite on a backend, and return pytest's exit code."""
    try:
        import pytest
    except ImportError:
        raise ImportError("The conformance suite needs pytest: pip install pytest") from None
    open_device(backend).close()  # one clear error, instead of one for every test
    suite = str(Path(__file__).with_name("suite"))
    isolation = ["-c", os.devnull, "--rootdir", suite, "--noconftest", "-p", "no:cacheprovider"]
    plugin = ["-p", "hal.testing.plugin", f"--hal-backend={backend}"]
    arguments = [suite, *isolation, *plugin, "-ra", *pytest_arguments]
    return int(pytest.main(arguments, list(pytest_plugins)))
