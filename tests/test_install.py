"""A new user's first steps: install in a clean environment, and run the examples and the docs."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]
ROOT = Path(__file__).parent.parent
WRITE_WEIGHTS = """
import ml_dtypes, numpy as np, safetensors.numpy
matrix = np.random.default_rng(0).standard_normal((500, 32)).astype(ml_dtypes.bfloat16)
safetensors.numpy.save_file({"embed": matrix, "bias": np.ones(3)}, "own.safetensors")
"""


def run(*command, cwd):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module", params=["wheel", "git"])
def python(request, tmp_path_factory):
    """A new environment's interpreter, with the working tree installed in it."""
    folder = tmp_path_factory.mktemp(request.param)
    source = folder / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    python = folder / "env/bin/python"
    if request.param == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", source, cwd=folder)
        requirement = f"{next(folder.glob('plughal-*.whl'))}[examples]"
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *arguments, cwd=source)
        requirement = f"plughal[examples] @ git+file://localhost{source}"
    run(python, "-m", "pip", "install", requirement, cwd=folder)
    shutil.rmtree(source)
    return python


def assert_recovered(printed):
    assert printed.count("answered correctly") == 3
    assert "killed by SIGKILL" in printed
    assert "Left in shared memory: nothing" in printed


def test_the_quickstart_runs(python, tmp_path):
    assert_recovered(run(python, ROOT / "examples/quickstart.py", cwd=tmp_path))


def test_the_real_weights_example_runs_on_a_named_file(python, tmp_path):
    run(python, "-c", WRITE_WEIGHTS, cwd=tmp_path)
    assert_recovered(
        run(python, ROOT / "examples/real_weights.py", "own.safetensors", cwd=tmp_path)
    )


def test_the_code_in_the_docs_runs(python, tmp_path):
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    programs = [
        "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.S)) for page in pages
    ]
    assert programs[0]
    for program in filter(None, programs):
        run(python, "-W", "error", "-c", program, cwd=tmp_path)
