"""A new user's first steps: install in a clean environment, and run the examples and the docs."""

import ast
import os
import re
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from PIL import Image

from hal import errors, plugin
from support.pages import code_of
from support.processes import TESTS
from support.variants import prepare

pytestmark = [pytest.mark.install, pytest.mark.timeout(600)]
ROOT = TESTS.parent
DISK_BACKEND = ROOT / "examples/disk_backend"
WRITE_WEIGHTS = """
import ml_dtypes, numpy as np, safetensors.numpy
matrix = np.random.default_rng(0).standard_normal((500, 32)).astype(ml_dtypes.bfloat16)
safetensors.numpy.save_file({"embed": matrix, "bias": np.ones(3)}, "own.safetensors")
"""


def run(*command, cwd, quiet=False):
    result = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not (quiet and result.stderr), result.stderr
    return result.stdout


def clone_and_environment(folder):
    source = folder / "source"
    built = shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "*.so")
    shutil.copytree(ROOT, source, ignore=built)
    run(sys.executable, "-m", "venv", "env", cwd=folder)
    return source, folder / "env/bin/python"


def install(folder, origin, extras=""):
    """Return a new environment's interpreter, with the working tree installed in it."""
    source, python = clone_and_environment(folder)
    if origin == "wheel":  # built offline, with nothing but these two
        run(python, "-m", "pip", "install", "--upgrade", "setuptools", "Cython", cwd=folder)
        offline = "--no-deps", "--no-index", "--no-build-isolation"
        run(python, "-m", "pip", "wheel", *offline, source, cwd=folder)
        requirement = f"{next(folder.glob('plughal-*.whl'))}{extras}"
    else:
        git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *arguments, cwd=source)
        requirement = f"plughal{extras} @ git+file://localhost{source}"
    run(python, "-m", "pip", "install", requirement, cwd=folder)
    shutil.rmtree(source)
    return python


@pytest.fixture(scope="module", autouse=True)
def quick_builds():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CFLAGS", "-O0")
        yield


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    return install(tmp_path_factory.mktemp("wheel"), "wheel", "[examples]")


def assert_recovered(printed):
    assert printed.count("answered correctly") == 3
    assert "killed by SIGKILL" in printed
    assert "Left in shared memory: nothing" in printed


@pytest.mark.skipif(not shutil.which(os.getenv("CC", "cc")), reason="there is no C compiler")
@pytest.mark.parametrize("origin", ["wheel", pytest.param("git", marks=pytest.mark.slow)])
def test_the_quickstart_runs_on_the_compiled_core(origin, python, tmp_path):
    python = python if origin == "wheel" else install(tmp_path, origin)
    assert "The compiled core is in use." in run(python, "-m", "hal", "devices", cwd=tmp_path)
    assert_recovered(run(python, ROOT / "examples/quickstart.py", cwd=tmp_path))


@pytest.mark.parametrize("origin", [pytest.param("wheel", marks=pytest.mark.slow), "git"])
def test_with_no_compiler_it_installs_and_the_quickstart_runs(origin, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "no-such-compiler"))
    python = install(tmp_path, origin)
    printed = " ".join(run(python, "-m", "hal", "devices", cwd=tmp_path).split())
    assert "The compiled core is not in use" in printed
    assert "Install a C compiler" in printed
    assert_recovered(run(python, ROOT / "examples/quickstart.py", cwd=tmp_path))


def test_the_real_weights_example_runs_on_a_named_file(python, tmp_path):
    run(python, "-c", WRITE_WEIGHTS, cwd=tmp_path)
    assert_recovered(
        run(python, ROOT / "examples/real_weights.py", "own.safetensors", cwd=tmp_path)
    )


def test_the_graph_example_runs(python, tmp_path):
    printed = run(python, ROOT / "examples/graph_sampler.py", cwd=tmp_path, quiet=True)
    assert "30 batches from 3 samplers match" in printed


def test_the_learners_actors_get_better(python, tmp_path):
    printed = run(python, ROOT / "examples/learner_and_actors.py", cwd=tmp_path, quiet=True)
    first, *_, last = map(int, re.findall(r"(\d+)%", printed))
    assert first < 45 < 75 < last


def test_the_pool_example_survives_a_segfault(python, tmp_path):
    printed = run(python, ROOT / "examples/decode_images.py", cwd=tmp_path)
    assert len(set(re.findall(r"60 images in .* \(checksum (\d+)\)", printed))) == 1
    assert printed.endswith("One task of 10 segfaulted, and 1 failed.\n  The pool goes on.\n")


def test_the_code_in_the_docs_runs(python, tmp_path):
    programs = list(map(code_of, [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]))
    assert programs[0]
    for program in filter(None, programs):
        run(python, "-W", "error", "-c", program, cwd=tmp_path)


def test_the_image_filter_takes_a_named_picture(python, tmp_path):
    Image.new("L", (5, 3), 200).save(tmp_path / "grey.jpg")
    run(python, ROOT / "examples/image_filter.py", "grey.jpg", "--out", "out.png", cwd=tmp_path)
    assert np.array_equal(pixels(tmp_path / "out.png"), np.full((3, 5, 4), [223, 223, 223, 255]))


@pytest.fixture(scope="module")
def wheels(python):
    """The folder of plughal's wheel, with those of the other packages built beside it."""
    folder, sources = python.parents[2], [ROOT / "plugins/vulkan", ROOT / "plugins/cuda"]
    run(python, "-m", "pip", "install", "--no-compile", "hatchling", "pytest", cwd=folder)
    build = ["wheel", "--no-deps", "--no-build-isolation", *sources, DISK_BACKEND]
    run(python, "-m", "pip", *build, cwd=folder)
    return folder


def test_every_wheel_ships_its_types(wheels):
    marked = set()
    for wheel in wheels.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            marked |= {name for name in archive.namelist() if name.endswith("py.typed")}
    packages = "hal", "plughal_shm", "plughal_vulkan", "plughal_cuda", "plughal_disk"
    assert marked == {f"{package}/py.typed" for package in packages}


def test_the_outside_backend_conforms_and_is_not_the_default(python, wheels, tmp_path):
    run(python, "-m", "pip", "install", *wheels.glob("plughal_disk-*.whl"), cwd=tmp_path)
    code = "import hal; print(*(info.id for info in hal.devices()), hal.open().info.id)"
    assert run(python, "-c", code, cwd=tmp_path) == "disk:0 shm:0 shm:0\n"
    printed = run(python, "-m", "hal.testing", "disk", "-q", cwd=tmp_path)
    assert int(re.search(r"(\d+) passed", printed)[1]) > 300
    assert "'kernels'" not in printed  # as it would be among the reasons for skips


def test_the_outside_backend_imports_only_the_plugin_api():
    imported = set()
    for path in DISK_BACKEND.glob("*/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
    ours = {name for name in imported if name.startswith(("hal", "plughal"))}
    public = {f"{each.__name__}.{name}" for each in (errors, plugin) for name in each.__all__}
    assert ours
    assert ours <= public


def pixels(path):
    with Image.open(path) as image:
        return np.asarray(image)


@pytest.mark.vulkan
def test_one_setting_moves_the_examples_to_vulkan(request, tmp_path, monkeypatch):
    prepare(request, "vulkan")
    source, python = clone_and_environment(tmp_path)
    with monkeypatch.context() as patch:  # this way, the examples also run on the plain twins
        patch.setenv("CC", str(tmp_path / "no-such-compiler"))
        run(python, "-m", "pip", "install", ".", "./plugins/vulkan", cwd=source)
    for backend in ("shm", "vulkan"):
        monkeypatch.setenv("HAL_BACKEND", backend)
        example = ROOT / "tests/golden/image_filter.py"  # as it was released, in three forms
        printed = run(python, example, "--out", f"{backend}.png", cwd=tmp_path, quiet=True)
        assert f"on {backend}:0" in printed
        assert "Every pixel matches NumPy's" in printed
        printed = run(python, ROOT / "examples/digit_reader.py", cwd=tmp_path, quiet=True)
        assert f"On {backend}:0" in printed
        assert (printed.count("replayed"), printed.count("recorded")) == (2, 4)
        sure, right = map(int, re.search(r"500, .* (\d+), .* (\d+)", printed).groups())
        assert 250 < 0.97 * sure < right <= sure < 500
        assert "Every result matches NumPy's" in printed
        printed = run(python, ROOT / "examples/shared_weights.py", cwd=tmp_path)
        assert f"bytes of {backend}:0, once" in printed
        assert len(set(re.findall(r"worker (\d+) is right about 9.* 0 bytes", printed))) == 3
    cartoon = pixels(tmp_path / "vulkan.png")
    assert np.array_equal(cartoon, pixels(tmp_path / "shm.png"))
    assert 0.02 < (cartoon[..., :3] == 0).all(axis=2).mean() < 0.2  # outlines, and not only those
    for page in ("devices", "streams", "kernels", "transfers", "operators", "references"):
        run(python, "-c", code_of(ROOT / f"docs/{page}.md"), cwd=tmp_path, quiet=True)
