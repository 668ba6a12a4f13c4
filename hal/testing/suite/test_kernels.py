"""Kernels and launches."""

import numpy as np
import pytest

import hal
from hal.testing.comparing import assert_same

pytestmark = pytest.mark.kernels


@pytest.mark.parametrize("kind", ["device", "host", "storage"])
@pytest.mark.parametrize("count", [1, 100, 300_001])
def test_a_launch_reads_writes_and_takes_scalars(device, kernels, kind, count):
    x, y = device.put(np.arange(count, dtype="f4")), device.empty(count, "f4", kind)
    y.fill(1)
    stream = device.stream()
    for scale in (0.5, np.float32(2), 1):
        stream.launch(kernels["saxpy"], count, reads=[x], writes=[y], scalars=[count, scale])
    assert_same(device.put(y).numpy(), np.arange(count, dtype="f4") * 3.5 + 1)


def test_a_launch_has_up_to_three_axes(device, kernels):
    out = device.zeros((3, 5, 9), "u4")
    device.stream().launch(kernels["coordinates"], (9, 5, 3), writes=out, scalars=(9, 5, 3))
    z, y, x = np.indices((3, 5, 9), np.uint32)
    assert_same(out.numpy(), x + 100 * y + 10_000 * z)


@pytest.mark.parametrize("start", [0, 1, 3, 64])
def test_a_launch_on_slices_leaves_their_neighbours_alone(device, kernels, start):
    expected = np.arange(300, dtype="u4")
    tensor = device.put(expected)
    a, b, out = (slice(at + start, at + start + 70) for at in (0, 2, 128))
    device.stream().launch(
        kernels["add"], 70, reads=[tensor[a], tensor[b]], writes=tensor[out], scalars=[3]
    )
    expected[out] = expected[a] * 3 + expected[b]
    assert_same(tensor.numpy(), expected)


def test_a_tensor_may_be_both_read_and_written(device, kernels):
    tensor = device.put(np.arange(10, dtype="u4"))
    device.stream().launch(kernels["add"], 10, reads=[tensor, tensor], writes=tensor, scalars=[2])
    assert_same(tensor.numpy(), np.arange(10, dtype="u4") * 3)


def test_a_kernel_sees_each_tensors_own_length_even_if_that_is_zero(device, kernels):
    out, reads = device.empty(2, "u4"), [device.zeros(0, "u4"), device.zeros(40, "u4")[4:9]]
    device.stream().launch(kernels["lengths"], 1, reads=reads, writes=out)
    assert out.numpy().tolist() == [0, 5]


def test_a_launch_of_no_invocations_does_nothing(device, kernels):
    tensor = device.zeros(4, "u4")
    for size in (0, (4, 0)):
        device.stream().launch(kernels["step"], size, writes=tensor, scalars=[1])
    assert not tensor.numpy().any()


def test_many_launches_on_many_tensors_run_in_order(device, kernels):
    stream, tensors = device.stream(), [device.zeros(3, "u4") for _ in range(150)]
    for round_number in range(3):
        for index, tensor in enumerate(tensors):
            stream.launch(kernels["step"], 3, writes=tensor, scalars=[index + round_number])
    assert [tensor.numpy()[2] for tensor in tensors] == [13 * index + 5 for index in range(150)]


def test_a_launch_keeps_what_it_was_given(device, kernels, hold):
    stream, scalars, kernel = device.stream(), [2], kernels["add"]
    source, out = device.put(np.arange(5, dtype="u4")), device.empty(5, "u4")
    release = hold(stream)
    stream.launch(kernel, 5, reads=[source, source], writes=out, scalars=scalars)
    scalars[0] = 0
    source.free()
    kernel.free()
    kernel.free()
    successor = device.zeros(5, "u4")
    release()
    assert_same(out.numpy(), np.arange(5, dtype="u4") * 3)
    with pytest.raises(hal.ClosedError, match="kernel"):
        stream.launch(kernel, 5, reads=[out, out], writes=successor, scalars=scalars)


def test_a_kernel_with_no_form_for_the_backend_names_the_one_it_needs(device, kernels):
    with pytest.raises(ValueError, match=f"needs a kernel given as .*{kernels['add'].form}=.*ink="):
        device.kernel(ink="text")


BAD_LAUNCHES = {
    "print, 4, writes=t, scalars=[1]": (TypeError, "Device.kernel"),
    "k, -1, writes=t, scalars=[1]": (ValueError, "negative"),
    "k, (1, 1, 1, 1), writes=t, scalars=[1]": (ValueError, "three axes"),
    "k, 4.0, writes=t, scalars=[1]": (TypeError, "size"),
    "k, 1 << 70, writes=t, scalars=[1]": (ValueError, "allows"),
    "k, 4, writes=[np.zeros(4, 'u4')], scalars=[1]": (TypeError, r"writes\[0\] must be a Tensor"),
    "k, 4, writes=np.zeros(4, 'u4'), scalars=[1]": (TypeError, "writes must be"),
    "k, 4, writes=t, scalars=1": (TypeError, "list of numbers"),
    "k, 4, writes=t, scalars=[t]": (TypeError, "scalar"),
    "k, 4, writes=freed, scalars=[1]": (hal.ClosedError, "freed"),
    "k, 4, writes=twin.zeros(4, 'u4'), scalars=[1]": (ValueError, "another open device"),
    "type(ks)(twin)['step'], 4, writes=t, scalars=[1]": (ValueError, "another open device"),
}


@pytest.mark.parametrize("arguments", BAD_LAUNCHES)
def test_a_bad_launch_is_refused_and_harms_nothing(device, backend, kernels, arguments):
    error, message = BAD_LAUNCHES[arguments]
    stream, tensor, freed = device.stream(), device.zeros(4, "u4"), device.zeros(4, "u4")
    freed.free()
    names = {
        "np": np,
        "s": stream,
        "k": kernels["step"],
        "ks": kernels,
        "t": tensor,
        "freed": freed,
    }
    with hal.open(backend) as twin, pytest.raises(error, match=message):
        eval(f"s.launch({arguments})", {**names, "twin": twin})
    stream.launch(kernels["step"], 4, writes=tensor, scalars=[1])
    assert set(tensor.numpy(stream=stream)) == {1}


def test_a_launch_takes_views_with_strides_and_leaves_what_is_between_them(device, kernels):
    array = np.arange(48, dtype="u4").reshape(6, 8)
    tensor = device.put(array)
    (a, b, out), expected = ([t[:4, 1::2], t[::-1][:4, :4].T, t[2:, ::2]] for t in (tensor, array))
    device.stream().launch(kernels["add"], 16, reads=[a, b], writes=out, scalars=[3])
    a, b, out = expected
    out[...] = a * 3 + b
    assert_same(tensor.numpy(), array)


def test_a_launch_counts_workgroups_from_a_number_or_a_tensor(device, kernels):
    kernel, tensor = kernels["coordinates"], device.zeros((2, 2, 4), "u4")
    if kernel.workgroup is None and kernel.form != "python":
        pytest.skip("its kernel has no workgroup of a fixed size")
    counts = [-(-size // each) for size, each in zip((4, 2, 2), kernel.workgroup or (1, 1, 1))]
    for groups in (counts, device.put(np.array(counts, "u4")), device.zeros(1, "u4")):
        tensor.fill(0)
        device.stream().launch(kernel, groups=groups, writes=tensor, scalars=(4, 2, 2))
        assert tensor[1, 1, 3].item() == (10103 if len(groups) == 3 else 0)
