"""Running the suite under pytest, apart from the settings of whatever project is around it."""

import os
from collections.abc import Sequence
from pathlib import Path

from hal.config import backend_choice
from hal.errors import BackendUnavailableError
from hal.opening import open as open_device
from hal.plugin.discovery import find_backend, new_hooks

#: The files that a backend with no device can run.
_HOST_FILES = ("test_channels.py", "test_store.py")


def run(
    backend: str, pytest_arguments: Sequence[str] = (), pytest_plugins: Sequence[object] = ()
) -> int:
    """Run the conformance suite on a backend, and return pytest's exit code."""
    try:
        import pytest
    except ImportError:
        raise ImportError("The conformance suite needs pytest: pip install pytest") from None
    paths = [suite := str(Path(__file__).with_name("suite"))]
    try:
        open_device(backend).close()  # one clear error, instead of one for every test
    except BackendUnavailableError:
        if _should_have_device(backend):
            raise
        paths = [os.path.join(suite, file) for file in _HOST_FILES]
    isolation = ["-c", os.devnull, "--rootdir", suite, "--noconftest", "-p", "no:cacheprovider"]
    plugin = ["-p", "hal.testing.plugin", f"--hal-backend={backend}"]
    arguments = [*paths, *isolation, *plugin, "-ra", *pytest_arguments]
    return int(pytest.main(arguments, list(pytest_plugins)))


def _should_have_device(backend: str) -> bool:
    choice = backend_choice(backend)
    assert choice is not None
    try:
        hooks = new_hooks(find_backend(choice.backend, choice.origin))
        return hooks.needs_device or bool(hooks.hal_devices())
    except Exception:  # which opening it has reported
        return True
