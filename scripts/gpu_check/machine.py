"""What this machine has, and an environment in which the working tree runs as if installed."""

import os
import platform
import shutil
import subprocess
import time
import tomllib
from collections.abc import Iterable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from gpu_check.running import run

ROOT = Path(__file__).resolve().parents[2]
#: For each need that takes a probe: its title in the report, its name, and its backend.
_PROBES = {
    "cuda": ("CUDA", "cuda", "cuda"),
    "vulkan": ("Vulkan", "vulkan", "vulkan"),
    "the validation layer": ("Validation layer", "layer", "vulkan"),
}
_PROBE_SECONDS = 25
_PROGRAMS = ("cc", "glslangValidator", "spirv-val")
_PACKAGES = ("numpy", "cupy-cuda12x", "cupy-cuda13x", "torch", "slangpy", "vulkan", "wgpu")


class Machine:
    def __init__(self, scratch: Path, is_rehearsal: bool) -> None:
        self._scratch, self._is_rehearsal = scratch, is_rehearsal
        #: Why each probe so far failed, if it did.
        self._failures: dict[str, str | None] = {}
        #: For the head of the report. Probes add to it.
        self.facts = _facts(is_rehearsal)

    def lacking(self, needs: Iterable[str]) -> str | None:
        """Say what is missing, of some modules, programs and probes. The slow probes come last."""
        absent = [
            need
            for need in needs
            if need not in _PROBES and not (shutil.which if need in _PROGRAMS else find_spec)(need)
        ]
        if absent:
            return f"Not installed: {', '.join(absent)}."
        return next(filter(None, (self._probe(need) for need in needs if need in _PROBES)), None)

    def environment(self, backend: str | None) -> dict[str, str]:
        """It has only that plugin, since the tests of one expect it to be the default."""
        path = [self._site(ROOT), ROOT, ROOT / "plugins/shm"]
        if backend is not None:
            path += [self._site(plugin := ROOT / "plugins" / backend), plugin]
        if self._is_rehearsal:
            path += [ROOT / "tests", *[ROOT / "tests/support/cuda_sim/site"] * (backend == "cuda")]
        folders = filter(None, [*map(str, path), os.environ.get("PYTHONPATH")])
        # With CI set, a skip is a failure.
        ours = {"PYTHONPATH": os.pathsep.join(folders), "PYTHONUNBUFFERED": "1", "CI": "true"}
        # A rehearsal may itself be run by a test.
        return {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_XDIST")} | ours

    def _probe(self, need: str) -> str | None:
        if need not in self._failures:
            title, name, backend = _PROBES[need]
            arguments = "-P", str(Path(__file__).with_name("probes.py")), name
            environment = self.environment(backend)
            outcome = run([*arguments, str(self._is_rehearsal)], ROOT, environment, _PROBE_SECONDS)
            last = outcome.output.strip().rpartition("\n")[2]
            if outcome.status is None:
                last = f"{title} did not answer in {_PROBE_SECONDS} s."
            self.facts[title] = last = last or f"{title}'s probe ended with {outcome.status}."
            self._failures[need] = None if outcome.status == 0 else last
        return self._failures[need]

    def _site(self, project: Path) -> Path:
        """A folder with what an install would write, for a backend to be found by entry point."""
        table = tomllib.loads((project / "pyproject.toml").read_text())["project"]
        name, version = table["name"], table["version"]
        folder = self._scratch / name / f"{name.replace('-', '_')}-{version}.dist-info"
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}")
        entries = map(" = ".join, table["entry-points"]["plughal.backends"].items())
        (folder / "entry_points.txt").write_text("\n".join(["[plughal.backends]", *entries]))
        return folder.parent


def _facts(is_rehearsal: bool) -> dict[str, str]:
    versions = {each.name: each.version for each in metadata.distributions() if each.name}
    packages = [f"{name} {versions[name]}" for name in _PACKAGES if name in versions]
    cores = len(os.sched_getaffinity(0))
    cards = "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"
    facts = {
        "Date": time.strftime("%Y-%m-%d", time.gmtime()),
        "Commit": _output_of("git", "describe", "--always", "--dirty"),
        "Host": f"Linux {platform.release()}, {platform.machine()}, {cores} cores",
        "Python": ", ".join([platform.python_version(), *packages]),
        "NVIDIA card and driver": "" if is_rehearsal else _output_of(*cards),
    }
    return {title: fact for title, fact in facts.items() if fact}


def _output_of(*command: str) -> str:
    try:
        result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return ""
    return "" if result.returncode else "; ".join(result.stdout.strip().splitlines())
