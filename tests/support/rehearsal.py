"""Run a group of benchmarks with no GPU, to check their code and results. No figure is printed.

plughal runs on the simulator, and torch on the CPU. CuPy's arrays cannot reach the simulator, so
those of its functions that the benchmarks call are replaced, with their own parameters.
"""

import contextlib
import ctypes
import io
import sys
import types
from unittest import mock

import numpy as np


class _Array(np.ndarray):
    data = property(lambda self: types.SimpleNamespace(ptr=self.ctypes.data))

    def get(self):
        return np.array(self)


def _raw_kernel(code, name):
    assert f'extern "C" __global__ void {name}(' in code  # or CuPy would not find it

    def accumulate(grid, block, args):
        (x, y, step), count = args, grid[0] * block[0]
        y[:count] += x[:count] * step

    return accumulate


def _stand_in_for_a_gpu():
    from benchmarks import cuda

    replacements = {
        "cupy.asarray": lambda a: np.asarray(a).copy().view(_Array),
        "cupy.empty": lambda shape, dtype: np.empty(shape, dtype).view(_Array),
        "cupy.RawKernel": _raw_kernel,
        "cupy.cuda.runtime.memcpyAsync": lambda dst, src, size, kind, stream: ctypes.memmove(
            dst, src, size
        ),
        "cupy.cuda.runtime.streamSynchronize": lambda stream: None,
        "cupyx.empty_like_pinned": np.empty_like,
    }
    for name, replacement in replacements.items():
        mock.patch(name, replacement).start()  # which fails if CuPy has no such name
    sizes = {"_BYTES": 1 << 20, "_ARRAYS": 20, "_BUNDLE_BYTES": 1 << 20, "_LAUNCHES": 5}
    mock.patch.multiple(cuda, _TORCH_DEVICE="cpu", **sizes).start()


def main():
    from benchmarks.__main__ import main as run_benchmarks

    if sys.argv[1].startswith("cuda"):
        _stand_in_for_a_gpu()
    sys.argv += ["--rounds", "2"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        run_benchmarks()
    for line in output.getvalue().splitlines():
        if line.startswith("### "):
            print(f"- Ran in a small form, with right results: {line.removeprefix('### ')}.")


if __name__ == "__main__":
    main()
