"""The one command for a GPU machine, rehearsed without one."""

import importlib
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import pytest

from support.processes import TESTS, is_running, run_python, wait_until
from support.variants import prepare

ROOT = TESTS.parent
COUNT = """#version 450
layout(local_size_x = 64) in;
layout(binding = 0) buffer Counts { uint counts[]; };
void main() { counts[gl_GlobalInvocationID.x] += 1; }
"""


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("check_gpu")


def command(*arguments, **variables):
    words = [sys.executable, ROOT / "scripts/check_gpu.py", *arguments]
    return subprocess.run(words, env=os.environ | variables, capture_output=True, text=True)


def results_in(report):
    return dict(re.findall(r"^\| `(.+?)` \| .*? \| (.*) \|$", report.read_text(), re.M))


HANG = """
import os, signal, sys, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
if child := os.fork():
    print("stuck in a driver", flush=True)
    with open(sys.argv[1], "w") as file:
        print(os.getpid(), child, file=file)
time.sleep(1000)
"""


def test_a_part_that_hangs_fails_or_lacks_a_tool_does_not_stop_the_rest(
    script, tmp_path, monkeypatch
):
    from gpu_check import running

    report, pids, ends = tmp_path / "report.md", tmp_path / "pids", running._ends
    waits = []

    def time_is_up_once_it_hangs(pid, seconds):
        waits.append(seconds)
        if len(waits) > 2:  # its time limit, and then its time to stop
            return ends(pid, seconds)
        wait_until(lambda: pids.exists() and pids.read_text())
        return ends(pid, 0)

    monkeypatch.setattr(running, "_ends", time_is_up_once_it_hangs)
    parts = [
        script.Part("hangs", "", ("-c", HANG, str(pids))),
        script.Part("fails", "", ("-c", "raise SystemExit('wrong data')")),
        script.Part("dies", "", ("-c", "import os; os.kill(os.getpid(), 9)")),
        script.Part("lacks", "", ("-c", ""), needs=("no_such_module",)),
        script.Part("reads", "", ("-c", f"print(open({str(report)!r}).read())")),
    ]
    assert script.check(parts, report, 100, is_rehearsal=True) == 1
    assert waits[:2] == [100, running.GRACE_SECONDS]
    assert results_in(report) == {
        "hangs": "**out of time**",
        "fails": "**failed** (1)",
        "dies": "**failed** (-9)",
        "lacks": "**not run.** Not installed: no_such_module.",
        "reads": "passed",
    }
    assert re.search("stuck in a driver.*wrong data", report.read_text(), re.S)
    so_far = results_in(tmp_path / "report.log")
    assert so_far == results_in(report) | {"reads": "started, and has not finished"}
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def test_the_report_has_a_benchmarks_tables_and_counts_its_targets(script, tmp_path):
    lines = "### Uploads", "- Met: 2x.", "- MISSED: 1x."
    part = script.Part("speed", "", ("-c", f"print(*{lines}, sep='\\n')"), is_benchmark=True)
    assert script.check([part], report := tmp_path / "report.md", 100, is_rehearsal=False) == 0
    assert results_in(report)["speed"].startswith("measured: targets met: 1 of 2")
    assert "\n".join(lines) in report.read_text()


def test_with_no_gpu_a_part_says_so_and_does_not_pass(tmp_path):
    report = tmp_path / "report.md"
    result = command("cuda-suite", "--report", report, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 2, result.stdout + result.stderr
    assert re.match(r"\*\*not run.*(CuPy|NVIDIA)", results_in(report)["cuda-suite"])
    assert "no part is named 'metal'" in command("metal").stderr


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("cuda", marks=pytest.mark.cupy),
        pytest.param("vulkan", marks=pytest.mark.vulkan),
    ],
)
def test_the_rehearsal_runs_each_part_that_has_its_tools(request, script, tmp_path, name):
    prepare(request, "cuda-sim" if name == "cuda" else name)
    result = command("--rehearse", f"{name}*", "--report", report := tmp_path / "report.md")
    results, text = results_in(report), report.read_text()
    for part in (each for each in script.parts(True) if each.backend == name):
        absent = [n for n in ("torch", "slangpy", "wgpu") if n in part.needs and not find_spec(n)]
        expected = f"**not run.** Not installed: {absent[0]}" if absent else "passed"
        assert results[part.name].startswith(expected), text
    assert result.returncode == (2 if "not run" in text else 0)
    assert "**Simulated: no GPU was used.**" in text
    assert {"cuda": "- CUDA: ", "vulkan": "- Vulkan: "}[name] in text
    assert not re.search(r"\d ?(µs|ms|s|x)\b", text.partition("| part |")[2])


@pytest.mark.torch
def test_the_benchmark_of_loans_runs_beside_torch_on_the_host(monkeypatch, capsys):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.loans import race_loans

    race_loans("shm", "cpu", 2)
    assert "as fast as torch.multiprocessing" in capsys.readouterr().out


@pytest.mark.vulkan
def test_the_benchmarks_raw_vulkan_calls_keep_up_with_the_backend(request):
    """They are set up by its private classes."""
    prepare(request, "vulkan")
    code = f"""
        sys.path.insert(0, {str(ROOT)!r})
        os.environ["HAL_VULKAN_VALIDATION"] = "0"  # they free nothing
        from benchmarks.raw_vulkan import Raw

        run, read = Raw(False).launches({COUNT!r}, 256, 3)
        run()
        print(set(read().tolist()))
    """
    assert run_python(code) == "{3}\n"
