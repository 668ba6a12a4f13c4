"""Run the cuda backend's tests and its benchmark on this machine's GPU, from the working tree.

It installs nothing and uses no network. The interpreter needs plughal's dependencies, CuPy with
NVRTC, torch, pytest, pytest-timeout and hypothesis. Arguments go to pytest.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROBE = """
import sys, hal
try:
    print("Testing on", hal.open("cuda").info.name)
except hal.HalError as error:
    sys.exit(str(error))
"""


def register(project: Path, site: Path) -> None:
    """Write what an install would, for the backends to be found by entry point."""
    table = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    name, version = table["name"], table["version"]
    (folder := site / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    entries = map(" = ".join, table["entry-points"]["plughal.backends"].items())
    (folder / "entry_points.txt").write_text("\n".join(["[plughal.backends]", *entries]))


def main() -> int:
    with tempfile.TemporaryDirectory() as site:
        for project in (ROOT, ROOT / "plugins/cuda"):
            register(project, Path(site))
        path = [site, ROOT, ROOT / "plugins/shm", ROOT / "plugins/cuda"]
        path += filter(None, [os.environ.get("PYTHONPATH")])
        # With CI set, a skip is a failure.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, path)), "CI": "true"}

        def run(*arguments: str) -> int:
            return subprocess.call([sys.executable, *arguments], cwd=ROOT, env=environment)

        if status := run("-c", PROBE):
            return status
        tests = ["-m", "cuda", "--ignore=tests/test_install.py", "-p", "no:cacheprovider"]
        failed = run("-m", "pytest", *tests, *sys.argv[1:])
        return run("-m", "benchmarks", "cuda_uploads") or failed


if __name__ == "__main__":
    sys.exit(main())
