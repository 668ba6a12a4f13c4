"""What is checked, with the most telling first."""

import os
from importlib.util import find_spec
from typing import NamedTuple


class Part(NamedTuple):
    name: str
    summary: str
    #: Python's.
    arguments: tuple[str, ...]
    #: Modules, programs and probes, as `Machine.lacking` knows them.
    needs: tuple[str, ...] = ()
    #: The plugin that it is given.
    backend: str | None = None
    #: Is its output Markdown, for the report?
    is_benchmark: bool = False


class _Topic(NamedTuple):
    """Some of a backend's tests: those in its files with its markers, and no earlier topic's."""

    summary: str
    markers: str
    files: tuple[str, ...]
    #: The little that a rehearsal runs.
    sample: str
    needs: tuple[str, ...] = ()


_SUITE = "tests/testing/test_conformance.py"
_ALL, _FOR_ALL = ("tests",), ("PIL", "safetensors")
_A_PROGRAM = f"{_SUITE}::TestModel::test_random_programs_with_launches[{{}}-11]"
_WITH_CUPY = "tests/plugins/cuda/test_cuda_libraries.py"
_TOPICS = {
    "isolated": _Topic(
        "isolated devices", "isolated", (_SUITE,), _A_PROGRAM.replace("{}", "{}-isolated")
    ),
    "staged": _Topic(
        "staging, and memory as if it were not coherent",
        "staged or noncoherent",
        (_SUITE,),
        _A_PROGRAM.replace("{}", "{}-noncoherent"),
    ),
    "slang": _Topic(
        "Slang kernels",
        "slang",
        ("tests/kernels/test_slang.py",),
        "tests/kernels/test_slang.py::test_every_invocation_runs_once[{}]",
        ("slangpy",),
    ),
    "torch": _Topic(
        "the exchange with torch",
        "torch",
        _ALL,
        "tests/contrib/test_torch.py::test_a_state_dicts_tied_weights_arrive_as_one[{}]",
        ("torch", *_FOR_ALL),
    ),
    "cupy": _Topic(
        "the exchange with CuPy",
        "",
        (_WITH_CUPY,),
        f"{_WITH_CUPY}::test_an_export_keeps_its_order",
    ),
    "sharing": _Topic(
        "lent tensors, and bundles on the device",
        "sharing",
        (_SUITE, "tests/shared/test_resident.py"),
        f"{_SUITE}::TestLending::test_a_tensor_arrives_with_its_spec_on_the_same_device[{{}}]",
    ),
    "suite": _Topic("the conformance suite", "suite", (_SUITE,), _A_PROGRAM),
    "rest": _Topic(
        "the backend's own tests, faults and values",
        "",
        _ALL,
        "tests/device/test_device.py::test_a_structured_scalar_does_not_follow_its_source[{}]",
        _FOR_ALL,
    ),
}
#: These repeat the suite, and an isolated device starts a process for each test. So they run less.
_ONLY = dict.fromkeys(("isolated", "staged"), "hazards or moves_data")
_IGNORED = ("tests/project/test_install.py", "tests/project/test_check_gpu.py")
_PYTEST = ("pytest", "pytest_timeout", "hypothesis")
_NEEDS = {
    "cuda": ("cuda",),
    "vulkan": ("vulkan", "the validation layer", "glslangValidator", "spirv-val"),
}
_BUILD = """
import subprocess, sys
subprocess.run([sys.executable, "setup.py", "build_ext", "--inplace"], check=True)
from hal._native.loading import load_core
sys.exit(load_core())  # the build itself never fails
"""


def _tests(backend: str, name: str, is_rehearsal: bool) -> Part:
    topic, earlier = _TOPICS[name], list(_TOPICS)[: list(_TOPICS).index(name)]
    wanted = [f"({markers})" for markers in (topic.markers, _ONLY.get(name)) if markers]
    wanted += [f"not ({markers})" for each in earlier if (markers := _TOPICS[each].markers)]
    ignored = [*_IGNORED, *[_WITH_CUPY] * (name == "rest")]
    mark, options = backend, [*topic.files, *(f"--ignore={file}" for file in ignored)]
    if is_rehearsal:
        mark, variant = ("cupy", "cuda-sim") if backend == "cuda" else (backend, backend)
        options = [topic.sample.format(variant)]
    elif find_spec("xdist"):
        options += ["-n", str(min(len(os.sched_getaffinity(0)), 4))]
    options += ["-m", " and ".join([mark, *wanted]), "-q", "--tb=short", "-p", "no:cacheprovider"]
    needs = (*_PYTEST, *topic.needs, *_NEEDS[backend])
    return Part(f"{backend}-{name}", topic.summary, ("-m", "pytest", *options), needs, backend)


def _benchmark(name: str, summary: str, groups: str, is_rehearsal: bool, *needs: str) -> Part:
    backend, module = name.partition("-")[0], "support.rehearsal" if is_rehearsal else "benchmarks"
    arguments = "-m", module, *groups.split()[: 1 if is_rehearsal else None]
    return Part(name, f"speed: {summary}", arguments, (*needs, backend), backend, is_benchmark=True)


def parts(is_rehearsal: bool) -> list[Part]:
    def tests(backend: str, *names: str) -> list[Part]:
        return [_tests(backend, name, is_rehearsal) for name in names]

    def benchmark(name: str, summary: str, groups: str, *needs: str) -> Part:
        return _benchmark(name, summary, groups, is_rehearsal, *needs)

    bare = "-m", "hal.testing", "vulkan", "-q", "--tb=short", "-k"
    return [
        Part("build", "the compiled core", ("-c", _BUILD), ("setuptools", "Cython", "cc")),
        *tests("cuda", "suite", "sharing", "cupy", "torch", "rest"),
        benchmark("cuda-uploads", "uploads", "cuda_uploads"),
        benchmark("cuda-launches", "a queued launch", "cuda_launches"),
        benchmark("cuda-loans", "a tensor to a worker and back", "cuda_loans", "torch"),
        benchmark("cuda-attach", "attaching a 4 GB bundle", "cuda_attach"),
        *tests("vulkan", "suite", "sharing"),
        Part(
            "vulkan-bare",
            "the conformance suite, with no validation layer",
            (*bare, "launches and 11" if is_rehearsal else "not (test_store or test_channels)"),
            ("pytest", "vulkan"),
            "vulkan",
        ),
        *tests("cuda", "slang", "isolated"),
        *tests("vulkan", "rest", "slang", "isolated", "staged", "torch"),
        benchmark(
            "vulkan-speed",
            "allocation, launches and transfers",
            "vulkan_allocation vulkan_launches queued_launches vulkan_transfers",
            "wgpu",
            "glslangValidator",
        ),
    ]
