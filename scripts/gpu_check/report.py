"""The report, in Markdown. It is written again at each step, so it survives a run that does not."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_check.parts import Part
from gpu_check.running import Outcome

_SIMULATED = (
    "**Simulated: no GPU was used.** A few tests of each part ran on the CUDA simulator or on a "
    "software Vulkan driver, and the benchmarks ran only to check their results."
)
_COUNTS = re.compile(r"^(\d+ \w+(?:, \d+ \w+)*) in [\d.]+s", re.M)
_LAST_LINES, _LINE_LENGTH = 60, 240


class Report:
    def __init__(
        self, path: Path, facts: Mapping[str, str], parts: Sequence[Part], is_rehearsal: bool
    ) -> None:
        self._path, self._facts, self._is_rehearsal = path, facts, is_rehearsal
        self._results = dict.fromkeys(parts, "not reached")
        self._sections: list[str] = []
        #: For the process to exit with.
        self.status = 0
        #: The whole output of each part.
        self.log = path.with_name(f"{path.name.removesuffix('.md')}.log")
        path.parent.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")

    def start(self, part: Part) -> None:
        self._note(part, "started, and has not finished")

    def skip(self, part: Part, reason: str) -> None:
        self.status = self.status or 2
        self._note(part, f"**not run.** {reason}")

    def finish(self, part: Part, outcome: Outcome) -> None:
        status, output, seconds = outcome
        with self.log.open("a") as log:
            log.write(f"==== {part.name}\n{output}\n")
        verdict = {0: "passed", None: "**out of time**"}.get(status, f"**failed** ({status})")
        details = [c for counts in _COUNTS.findall(output)[-1:] for c in counts.split(", ")]
        details = [count for count in details if not count.endswith("deselected")]
        if part.is_benchmark and not self._is_rehearsal:
            met, missed = output.count("\n- Met: "), output.count("\n- MISSED: ")
            verdict = "measured" if status == 0 else verdict
            details.append(f"targets met: {met} of {met + missed}")
        if not self._is_rehearsal:
            details.append(f"{seconds:.0f} s")
        if status != 0:
            self.status = 1
            lines = [line[:_LINE_LENGTH] for line in output.strip().splitlines()[-_LAST_LINES:]]
            self._sections.append("\n".join([f"## {part.name}\n", "````text", *lines, "````"]))
        elif part.is_benchmark:
            self._sections.append(f"## {part.name}\n\n{output.strip()}")
        self._note(part, f"{verdict}: {', '.join(details)}" if details else verdict)

    def text(self) -> str:
        rows = ["| part | what | result |", "| --- | --- | --- |"]
        for part, result in self._results.items():
            rows.append(f"| `{part.name}` | {part.summary} | {result.replace('|', '/')} |")
        facts = "\n".join(f"- {title}: {fact}" for title, fact in self._facts.items())
        head = ["# plughal's GPU backends", *[_SIMULATED] * self._is_rehearsal, facts]
        return "\n\n".join([*head, "\n".join(rows), *self._sections]) + "\n"

    def _note(self, part: Part, result: str) -> None:
        self._results[part] = result
        self._path.write_text(self.text())
        print(f"{part.name}: {result}", flush=True)
