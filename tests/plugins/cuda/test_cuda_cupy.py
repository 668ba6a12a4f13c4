"""The cuda backend and its simulator, against the real CuPy and NVRTC. No GPU is needed."""

import ast
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hal
from hal.interop import dlpack
from hal.plugin import Source
from hal.testing import sources
from support import cuda_kernels, cuda_sim
from support.pages import code_of
from support.processes import TESTS

pytestmark = pytest.mark.cupy
ROOT = TESTS.parent
PLUGIN = ROOT / "plugins/cuda/plughal_cuda"
MODULES = ("runtime", "driver", "nvrtc")


@pytest.fixture
def cuda():
    return pytest.importorskip("cupy.cuda")


def arity(function):
    """The fewest and the most arguments, from the signature that starts its docstring."""
    inside = re.match(r"\w+\((.*?)\)", function.__doc__)[1]
    parameters = [each for each in inside.split(",") if each]
    return sum("=" not in each for each in parameters), len(parameters)


def uses():
    """Each module and name that the plugin uses, and its number of arguments if it is called."""
    tree = ast.parse((PLUGIN / "api.py").read_text())
    counts = {}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        assert not (call.keywords and ast.unparse(call.func).startswith(MODULES))
        at = {"self._call": 1, "self._release": 0}.get(ast.unparse(call.func))
        function, arguments = (
            (call.func, call.args) if at is None else (call.args[at], call.args[at + 1 :])
        )
        counts[function] = len(arguments)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in MODULES:
            yield node.value.id, node.attr, counts.get(node)


def test_all_that_the_plugin_uses_exists_as_used(cuda):
    found = list(uses())
    assert {("driver", "launchKernel", 11), ("runtime", "free", 1)} < set(found)
    for module, name, count in found:
        member = getattr(getattr(cuda, module), name)
        if count is None:
            assert isinstance(member, int) or issubclass(member, Exception), name
        else:
            fewest, most = arity(member)
            assert fewest <= count <= most, name


def test_the_simulator_has_the_real_constants_and_signatures(cuda):
    for real, stand_in in ((cuda.runtime, cuda_sim.Runtime), (cuda.driver, cuda_sim.Driver)):
        for name, member in vars(stand_in).items():
            if isinstance(member, int) and not name.startswith("_"):
                assert getattr(real, name) == member, name
            elif inspect.isfunction(member) and not name.startswith("_"):
                parameters = list(inspect.signature(member).parameters.values())[1:]
                fewest = sum(each.default is each.empty for each in parameters)
                assert arity(getattr(real, name)) == (fewest, len(parameters)), name
    assert cuda.runtime.CUDARuntimeError(2).status == 2
    assert {"type", "device", "devicePointer"} < set(dir(cuda.runtime.PointerAttributes))


def test_the_numbers_that_cupy_does_not_name_are_nvidias(cuda):
    from cuda import pathfinder
    from plughal_cuda import api, backend, compiler, errors

    header = Path(compiler.header_folders()[0], "driver_types.h").read_text()
    flags = {name: int(value, 16) for name, value in re.findall(r"define (\w+) .*?(0x\w+)", header)}
    assert tuple(
        flags[f"cudaHostRegister{name}"] for name in ("Portable", "Mapped", "ReadOnly")
    ) == (api._REGISTER_PORTABLE, api._REGISTER_MAPPED, api._REGISTER_READ_ONLY)
    streams = flags["cudaStreamLegacy"], flags["cudaStreamPerThread"]
    assert streams == (backend._LEGACY_STREAM, backend._PER_THREAD_STREAM)
    statuses = re.findall(r"/\*\*((?:(?!\*/).)*)\*/\s*cudaError(\w+)\s*=\s*(\d+)", header, re.S)
    names = {int(number): name for _, name, number in statuses}
    assert (names[errors.NOT_READY], names[errors._OUT_OF_MEMORY]) == (
        "NotReady",
        "MemoryAllocation",
    )
    assert [names[status] for status in errors._REASONS] == [
        *("InitializationError", "StubLibrary", "DevicesUnavailable", "NoDevice"),
        *("SystemDriverMismatch", "CompatNotSupportedOnDevice"),
    ]
    fatal = {int(n) for text, _, n in statuses if re.search(r"be[\s*]+terminated", text)}
    assert 700 in fatal <= errors._STICKY
    assert names[errors._CAPTURE_INVALIDATED] == "StreamCaptureInvalidated"
    header = Path(pathfinder.find_nvidia_header_directory("nvrtc"), "nvrtc.h").read_text()
    assert f"NVRTC_ERROR_OUT_OF_MEMORY = {errors._NVRTC_OUT_OF_MEMORY}," in header
    assert f"NVRTC_ERROR_BUILTIN_OPERATION_FAILURE = {errors._NVRTC_LACKS_BUILTINS}," in header


def every_kernel():
    """Each source in the repository, with the names of its kernels."""
    texts = [file.read_text() for file in PLUGIN.glob("*.cu")]
    texts += [sources.CUDA_HEADER + source for source in sources.CUDA.values()]
    for example in [*ROOT.glob("examples/*.py"), *ROOT.glob("tests/golden/*.py")]:
        if "__global__" in example.read_text():
            names = runpy.run_path(str(example))
            texts += [
                names.get("CUDA_HEADER", "") + v for k, v in names.items() if k.endswith("_CUDA")
            ]
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        constants = (n for n in ast.walk(ast.parse(code_of(page))) if isinstance(n, ast.Constant))
        texts += [node.value for node in constants if "__global__" in str(node.value)]
        texts += re.findall(r"```cuda\n(.*?)```", page.read_text(), re.S)
    texts += [cuda_kernels.SCALARS, cuda_kernels.SWAP, cuda_kernels.STRAY]
    texts += [cuda_kernels.REDUCE, cuda_kernels.MISBEHAVE]
    reverse = cuda_kernels.REVERSE.replace('#include "items.h"', "using ITEM = float;")
    texts.append(f"#define HAL_BLOCK 4\n#define OFFSET 1\n{reverse}")
    nodes = ast.walk(ast.parse((ROOT / "benchmarks/cuda.py").read_text()))
    texts += [
        n.value for n in nodes if isinstance(n, ast.Constant) and "__global__" in str(n.value)
    ]
    found = [(text, name) for text in texts for name in KERNEL.findall(text)]
    return [*found, (cuda_kernels.MARK, "mark<unsigned char>")]


KERNEL = re.compile(r"__global__ void (?:__launch_bounds__\S+ )?(\w+)\([^)]+\) {")


def test_every_kernel_in_the_repository_compiles(machine):
    """On the machine, so that the tests that run them find them in the cache."""
    from plughal_cuda.compiler import compile_kernel

    kernels = every_kernel()
    files = (
        file
        for folder in ("benchmarks", "docs", "examples", "hal", "plugins", "tests")
        for file in (ROOT / folder).rglob("*")
        if file.suffix in (".py", ".md", ".cu")
    )
    written = [name for file in files for name in KERNEL.findall(file.read_text())]
    assert sorted(written) == sorted(name.partition("<")[0] for _, name in kernels)
    for source, name in kernels:
        assert compile_kernel(Source(text=source, name=name), name, 90).image.startswith(b"\x7fELF")


HEADERS = [
    *("cooperative_groups.h", "cooperative_groups/reduce.h", "mma.h", "cuda_pipeline.h"),
    *("cuda_fp16.h", "cuda_bf16.h", "cuda_fp8.h", "cuComplex.h", "math_constants.h"),
    *("cuda/atomic", "cuda/barrier", "cuda/std/cstdint", "cuda/std/limits", "cuda/std/type_traits"),
    *("cub/block/block_reduce.cuh", "cub/warp/warp_reduce.cuh"),
]


def compiled(before, *folders):
    from plughal_cuda.compiler import compile_kernel

    source = Source(text=f"{before}\n{cuda_kernels.STRAY}", name="k", include=folders)
    return compile_kernel(source, "stray", 90)


def test_common_headers_compile_with_the_wheels_alone(cuda):
    from plughal_cuda.compiler import header_folders

    assert all("site-packages" in Path(folder).parts for folder in header_folders())
    assert compiled("\n".join(f"#include <{name}>" for name in HEADERS)).image


def test_a_header_is_found_beside_its_includer_and_never_in_the_working_directory(
    cuda, tmp_path, monkeypatch
):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/outer.h").write_text('#include "inner.h"')
    (tmp_path / "library/inner.h").write_text("using Inner = int;")
    assert compiled('#include "library/outer.h"\nusing Outer = Inner;', str(tmp_path)).image
    monkeypatch.chdir(tmp_path / "library")
    with pytest.raises(ValueError, match=r'cannot open source file "inner\.h"'):
        compiled('#include "inner.h"')


def test_a_kernel_is_compiled_again_once_cudas_headers_are_replaced(cuda, tmp_path, monkeypatch):
    monkeypatch.setattr("plughal_cuda.compiler.header_folders", lambda: [str(tmp_path)])
    for version in (1, 2):
        (tmp_path / "version.h").write_text(f"#define HAL_BLOCK {version}")
        os.utime(tmp_path, (version, version))  # as an install does, by replacing its files
        assert compiled("#include <version.h>").block == (version, 1, 1)


def test_a_log_that_is_not_utf_8_is_still_shown(cuda, tmp_path):
    (tmp_path / "old.h").write_bytes(b"#error caf\xe9\n")
    with pytest.raises(ValueError, match=r"(?s)does not compile.*old\.h\(1\)"):
        compiled('#include "old.h"', str(tmp_path))


@pytest.mark.parametrize("function", ["createProgram", "compileProgram"])
@pytest.mark.parametrize(
    ("status", "error"), [(1, hal.OutOfMemoryError), (7, hal.BackendUnavailableError)]
)
def test_a_failure_of_the_compilers_own_is_not_blamed_on_the_kernel(
    cuda, monkeypatch, function, status, error
):
    monkeypatch.setattr(cuda.nvrtc, function, lambda *_: cuda.nvrtc.check_status(status))
    with pytest.raises(error, match="NVRTC"):
        compiled("// It has never been compiled.")


def test_a_gpu_newer_than_the_compiler_gets_ptx(cuda):
    from plughal_cuda.compiler import compile_kernel

    compiled = compile_kernel(Source(text=cuda_kernels.STRAY, name="k"), "stray", 990)
    assert f".entry {compiled.symbol}(" in compiled.image.decode()


def test_cupy_reads_a_capsule_of_ours(cuda):
    import cupy

    described = dlpack.Described(0x7F00_0000_1000, np.dtype("f2"), (3, 4), (2, 6))
    for version in (None, (1, 0)):
        array = cupy.from_dlpack(dlpack.capsule_for(described, (2, 1), None, version))
        assert (array.data.ptr, array.dtype, array.shape, array.strides) == described[:4]
        assert array.data.device_id == 1


def refusal(prelude):
    program = f"{prelude}\nimport hal\nprint(hal.open().info.id)\nhal.open('cuda')"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.startswith(("shm", "vulkan"))
    return result.stderr.rpartition("hal.errors.BackendUnavailableError: ")[2]


def test_with_no_driver_or_gpu_the_error_is_the_documented_one(cuda, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    start = (
        "The NVIDIA driver finds no GPU"
        if cuda.runtime.driverGetVersion()
        else "No NVIDIA driver was found"
    )
    assert f"cannot run: {start}" in refusal("")
    assert start in (ROOT / "docs/cuda.md").read_text()


def test_with_no_cupy_the_error_names_the_extras(cuda):
    message = refusal("import sys; sys.modules['cupy'] = None")
    assert re.search(r"CuPy is not installed.*\[cuda13\].*\[cuda12\]", message)


def test_with_no_compiler_the_error_names_the_extras(machine, monkeypatch):
    def missing():
        raise RuntimeError("Failure finding libnvrtc.so")

    monkeypatch.setattr("cupy.cuda.nvrtc.getVersion", missing)
    with hal.open("cuda") as device, pytest.raises(hal.BackendUnavailableError, match="cuda13"):
        device.kernel(cuda=cuda_kernels.STRAY)
