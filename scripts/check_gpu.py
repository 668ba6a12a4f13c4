"""Test and measure the GPU backends on this machine, from the working tree, and write a report.

It installs nothing and uses no network. The status is 0 if every part passed, 1 if any failed or
ran out of time, and 2 if the rest passed but some lacked their tools.
"""

import argparse
import fnmatch
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpu_check.machine import ROOT, Machine
from gpu_check.parts import Part, parts
from gpu_check.report import Report
from gpu_check.running import run

#: With the probes before it, and the time that it is given to stop, a part is under eight minutes.
_SECONDS = 400


def check(chosen: Sequence[Part], path: Path, seconds: float, is_rehearsal: bool) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        machine = Machine(Path(scratch), is_rehearsal)
        report = Report(path, machine.facts, chosen, is_rehearsal)
        for part in chosen:
            report.start(part)
            if lacking := machine.lacking(part.needs):
                report.skip(part, lacking)
            else:
                environment = machine.environment(part.backend)
                report.finish(part, run(part.arguments, ROOT, environment, seconds))
    print(f"\n{report.text()}\nThe report is {path}, and all of the output is in {report.log}.")
    return report.status


def main() -> int:
    listing = "\n".join(f"  {part.name:18}{part.summary}" for part in parts(False))
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"The parts, in the order that they run:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", default=["*"], help="names, or patterns such as 'cuda*' (default: all)")
    add("--report", type=Path, default=ROOT / "build/gpu-report.md", help="the file to write")
    add("--seconds", type=float, default=_SECONDS, help="each part's time limit (%(default)s)")
    add("--rehearse", action="store_true", help="a short form, on the CUDA simulator and lavapipe")
    options = parser.parse_args()
    known, names = {part.name: part for part in parts(options.rehearse)}, set()
    for pattern in options.parts:
        if not (found := fnmatch.filter(known, pattern)):
            parser.error(f"no part is named {pattern!r}. There are {', '.join(known)}.")
        names.update(found)
    # A part has a session of its own, so no signal reaches it but through this process.
    for number in (signal.SIGHUP, signal.SIGTERM):
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    chosen = [part for name, part in known.items() if name in names]
    return check(chosen, options.report, options.seconds, options.rehearse)


if __name__ == "__main__":
    sys.exit(main())
