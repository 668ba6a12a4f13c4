"""A Python kernel's arguments by name, its constants and its declared order."""

import numpy as np
import pytest

import hal

pytestmark = pytest.mark.core


@pytest.fixture
def cpu():
    with hal.open("shm") as device:
        yield device


def affine(x, bias, out, matrix, scale=1.0, *, offset=0):
    out[...] = scale * (matrix @ x) + bias + offset


def test_names_vectors_defaults_and_constants(cpu):
    kernel, stream = cpu.kernel(python=affine, constants={"offset": 100}), cpu.stream()
    assert [each.name for each in kernel.parameters] == ["x", "bias", "out", "matrix", "scale"]
    x, bias, out, matrix = cpu.put(np.ones(2)), cpu.full(2, 10.0), cpu.empty(2, "f8"), np.eye(2)
    stream.launch(kernel, 1, reads={"bias": bias, "x": x}, writes=out, scalars={"matrix": matrix})
    matrix *= 2
    assert out.numpy().tolist() == [111, 111]
    stream.launch(kernel, groups=1, reads=[x, bias], writes={"out": out}, scalars=[matrix, 3])
    assert out.numpy().tolist() == [116, 116]


BAD = {
    "1, reads={'x': t, 'bais': t}": (ValueError, "Did you mean 'bias'"),
    "1, reads=[t, t], writes=t, scalars={'scale': 1}": (ValueError, "lacks 'matrix'"),
    "1, reads={'x': 1}": (TypeError, "must be a Tensor"),
    "1, scalars=['text']": (TypeError, "A scalar is"),
    "1, groups=1": (TypeError, "either"),
    "": (TypeError, "either"),
    "groups=t": (ValueError, "one to three uint32"),
    "1, shared_bytes=-1": (ValueError, "shared_bytes"),
}


@pytest.mark.parametrize("arguments", BAD)
def test_bad_arguments_are_refused(cpu, arguments):
    names = {"s": cpu.stream(), "k": cpu.kernel(python=affine), "t": cpu.zeros(2, "f8")}
    with pytest.raises(BAD[arguments][0], match=BAD[arguments][1]):
        eval(f"s.launch(k, {arguments})", names)


def test_a_constant_or_an_order_that_nothing_takes_is_refused(cpu):
    with pytest.raises(ValueError, match="constant 'ofset'"):
        cpu.kernel(python=affine, constants={"ofset": 1})
    with pytest.raises(ValueError, match="Did you mean 'bias'"):
        cpu.kernel(python=affine, order={"bais": "F"})
    with pytest.raises(ValueError, match="order must be"):
        cpu.kernel(python=affine, order="K")


def test_a_declared_order_is_checked_and_views_are_put_in_it(cpu):
    seen = []
    kernel = cpu.kernel(python=lambda m: seen.append(m.copy("K")), order={"m": "F"})
    stream, tensor = cpu.stream(), cpu.put(array := np.arange(12).reshape(3, 4))
    for view in (tensor.T, tensor[:, ::2], tensor.copy("F"), tensor[0]):
        stream.launch(kernel, 1, reads=view)
    with pytest.raises(ValueError, match=r"reads\[0\] is in the order \(0, 1\).*copy\('F'\)"):
        stream.launch(kernel, 1, reads=tensor)
    stream.synchronize()
    for found, expected in zip(seen, (array.T, array[:, ::2], array, array[0]), strict=True):
        assert found.flags.f_contiguous
        np.testing.assert_array_equal(found, expected)


def test_written_views_may_interleave_but_not_overlap(cpu):
    kernel = cpu.kernel(python=lambda a, b: (a.fill(1), b.fill(2)))
    stream, tensor = cpu.stream(), cpu.zeros(4, "u1")
    stream.launch(kernel, 1, writes=[tensor[::2], tensor[1::2]])
    assert tensor.numpy().tolist() == [1, 2, 1, 2]
    with pytest.raises(ValueError, match="overlap"):
        stream.launch(kernel, 1, writes=[tensor[::2], tensor[1:]])


def test_a_kernel_that_returns_its_result_is_warned_of(cpu, monkeypatch):
    stream, x, out = cpu.stream(), cpu.full(2, 1.0), cpu.zeros(2, "f8")

    def launch(function):
        stream.launch(cpu.kernel(python=function), 2, reads=x, writes=out)
        stream.synchronize()

    warned = []  # on a free-threaded build, `pytest.warns` does not hear the stream's thread
    monkeypatch.setattr("warnings.warn", lambda text, **_: warned.append(text))
    launch(lambda x, out: x * 2)
    assert "returned a result, which a launch ignores" in warned.pop()
    launch(lambda x, out: np.multiply(x, 2, out=out))
    assert not warned
    assert out.numpy().tolist() == [2, 2]
