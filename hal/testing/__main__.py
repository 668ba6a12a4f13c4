"""Run the conformance suite on a backend. Further arguments go to pytest, such as -k or -m."""

import argparse
import sys

from hal.errors import HalError
from hal.testing import run

parser = argparse.ArgumentParser(prog="python -m hal.testing", description=__doc__)
parser.add_argument("backend", help="a backend's name, or a device's id")
parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
options = parser.parse_args()
try:
    sys.exit(run(options.backend, options.pytest_arguments))
except (HalError, ImportError, ValueError) as error:
    sys.exit(f"{parser.prog}: {error}")
