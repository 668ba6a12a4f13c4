"""The twins of the plugin's own kernels, and of those of the suite, the examples and the docs."""

import functools
import runpy
from pathlib import Path

import numpy as np

from hal.plugin import reach_of
from hal.testing import kernels as suite
from support.cuda_sim.launches import twin

# The plugin's


@twin("u4*, u8, u4")
def hal_fill(launch, target, count, word):
    target[count - 1] = target[:count] = word


@twin("const u1*, u1*, V3072")
def hal_copy(launch, source, target, regions):
    for start, to, nbytes in np.frombuffer(regions, "i8").reshape(-1, 3)[: launch.threads[1]]:
        target[to + nbytes - 1] = source[start + nbytes - 1]
        target[to : to + nbytes] = source[start : start + nbytes]


_ITEM_TYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "bfloat16", "f2", "f4", "f8"]


@twin("u8, u8, V80")
def hal_copy_items(launch, source, target, layout):
    sizes, read, written, types = np.split(np.frombuffer(layout, "i4"), [6, 12, 18])
    sides = []
    for address, strides, code in zip((source, target), (read, written), types):
        form = np.dtype(_ITEM_TYPES[code]), tuple(sizes.tolist()), tuple(strides.tolist())
        start, stop = reach_of(address, *form)
        memory = launch.array(start, f"u{form[0].itemsize}", (stop - start) // form[0].itemsize)
        sides.append(np.ndarray(form[1], form[0], memory, address - start, form[2]))
    with np.errstate(all="ignore"):
        sides[1][...] = sides[0]


# The suite's


@twin("u4[], u4, const u4*, const u4*")
def add(launch, out, factor, a, b):
    count = min(len(out), launch.threads[0])
    suite.add(a[:count], b[:count], out[:count], factor)


@twin("u4[], u4")
def step(launch, state, increment):
    suite.step(state[: launch.threads[0]], increment)


@twin("const f4*, f4*, i4, f4")
def saxpy(launch, x, y, count, scale):
    suite.saxpy(x, y, min(count, launch.threads[0]), scale)


def _grid(launch, array, *sizes):
    """The array in the shape that `sizes` give along x, y and z, if the launch covers those."""
    is_covered = all(size <= most for size, most in zip(sizes, launch.threads))
    launch.machine.require(is_covered, f"{launch.threads} threads do not cover {sizes}")
    return array[: np.prod(sizes)].reshape(sizes[::-1])


@twin("u4*, u4, u4, u4")
def coordinates(launch, out, *sizes):
    launch.machine.require(launch.block == (4, 2, 2), "HAL_BLOCK is ignored")
    suite.coordinates(_grid(launch, out, *sizes), *sizes)


@twin("const u4[], const u4[], u4*")
def lengths(launch, a, b, out):
    suite.lengths(a, b, out[:2])


@twin("const u4*, u4*, u4, u4")
def transpose(launch, matrix, out, rows, columns):
    out[: rows * columns] = _grid(launch, matrix, rows, columns).T.ravel()


@twin("const u4[], u4*, i4*, i4")
def keep_odd(launch, *arguments):
    launch.machine.require(launch.threads == (1, 1, 1), "its threads would race")
    suite.keep_odd(*arguments)


def _leaves(launch, table, dtype, depth):
    for address, nbytes in table.reshape(-1, 2).tolist():
        if nbytes and depth:
            yield from _leaves(launch, launch.array(address, "u8", nbytes // 8), dtype, depth - 1)
        elif nbytes:
            yield launch.array(address, dtype, nbytes // 4)


@twin("u8*, u4, u4")
def step_all(launch, table, increment, depth):
    for leaf in _leaves(launch, table[: 2 * launch.threads[1]], "u4", depth):
        suite.step(leaf, increment)


# The examples'


@functools.cache
def _example(name):
    return runpy.run_path(str(Path(__file__).parents[3] / f"{name}.py"))


def _stage(name, source_type, target_type):
    def run(launch, source, target, width, height, setting):
        planes = [_grid(launch, plane, width, height) for plane in (source, target)]
        planes = [p[..., None].view("u1") if p.dtype == "u4" else p for p in planes]
        _example("tests/golden/image_filter")[name](*planes, width, height, setting)

    run.__name__ = name
    twin(f"const {source_type}*, {target_type}*, i4, i4, i4")(run)


_stage("grey", "u4", "i4")
_stage("blur", "i4", "i4")
_stage("edges", "i4", "i4")
_stage("ink", "i4", "u4")


@twin("const f4*, const f4*, const f4*, f4*, u4, u4, u4, ?")
def dense(launch, x, w, b, out, rows, inputs, outputs, rectify):
    x, w = x[: rows * inputs], w[: inputs * outputs].reshape(inputs, outputs)
    out = _grid(launch, out, outputs, rows)
    _example("examples/digit_reader")["dense"](
        x, w, b[:outputs], out, rows, inputs, outputs, rectify
    )


@twin("f4*, u4, u4")
def softmax(launch, scores, rows, columns):
    covered = scores[: min(rows, launch.threads[0]) * columns]
    _example("examples/digit_reader")["softmax"](covered.reshape(-1, columns))


@twin("const f4[], i4*, i4*, i4, f4")
def keep_sure(launch, scores, out, sizes, columns, threshold):
    scores = scores.reshape(-1, columns)
    out = out[: 2 * len(scores)].reshape(-1, 2)
    _example("examples/digit_reader")["keep_sure"](scores, out, sizes, columns, threshold)


# The docs'


@twin("const f4*, f4[], f4")
def saxpy(launch, x, y, scale):  # noqa: F811  (its parameters tell it from the suite's)
    suite.saxpy(x, y, min(len(y), launch.threads[0]), scale)


@twin("const f4[], const f4[], f4*")
def add_bias(launch, x, bias, out):
    count = min(len(x), launch.threads[0])
    out[:count] = x[:count] + np.resize(bias, count)


@twin("u8*")
def double_all(launch, table):
    for leaf in _leaves(launch, table[: 2 * launch.threads[1]], "f4", 0):
        leaf *= 2
