"""The conformance suite, for any backend's author: `python -m hal.testing BACKEND`.

It needs pytest, which the `testing` extra installs.
"""

from hal.testing.kernels import KERNELS
from hal.testing.runner import run

__all__ = ["KERNELS", "run"]
