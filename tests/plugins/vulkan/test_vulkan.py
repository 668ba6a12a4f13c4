"""The Vulkan backend, beyond the conformance suite. Any validation message fails a test."""

import functools

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.kernels.tools import compile_glsl
from hal.plugin import Source
from hal.testing.comparing import assert_same
from hal.testing.watching import hook_calls
from support.processes import open_descriptors, run_python
from support.service import Service
from support.variants import prepare, validation_messages

pytestmark = [pytest.mark.moves_data, pytest.mark.vulkan]


@pytest.fixture
def backend(request):
    return prepare(request, "vulkan")


def glsl(declarations, body="", size="local_size_x = 1"):
    return f"#version 450\n{declarations}\nlayout({size}) in;\nvoid main() {{ {body} }}"


@pytest.mark.parametrize("command", ["copy", "launch"])
def test_the_validation_layer_catches_a_missing_barrier(device, kernels, monkeypatch, command):
    stream, first, second = device.stream(), device.empty(64, "u4"), device.empty(64, "u4")
    monkeypatch.setattr(inner_of(device).hooks, "hal_barrier", lambda stream: None)
    with validation_messages() as messages:
        if command == "copy":
            first.fill(1, stream=stream)
            second.copy_from(first, stream=stream)
        else:
            stream.launch(kernels["step"], 64, writes=first, scalars=[1])
            stream.launch(kernels["add"], 64, reads=[first, first], writes=second, scalars=[1])
        stream.synchronize()
    assert any("READ_AFTER_WRITE" in message for message in messages)


class Spy:
    """Stands in for the driver's functions, and may give a result of its own."""

    def __init__(self, monkeypatch, module, **results):
        module = pytest.importorskip(f"plughal_vulkan.{module}")
        self.real, self.results, self.calls = module.lib, results, []
        monkeypatch.setattr(module, "lib", self)

    def __getattr__(self, name):
        def call(*arguments):
            self.calls.append((name, *arguments))
            return self.results.get(name) or getattr(self.real, name)(*arguments)

        return call

    def count(self, name):
        return sum(call[0] == name for call in self.calls)


def test_every_batch_ends_in_a_barrier_for_the_host_which_no_layer_checks(device, monkeypatch):
    from plughal_vulkan.api import vk

    spy = Spy(monkeypatch, "batch")
    device.zeros(4, "u4").numpy()
    (_, _, _, stage, _, _, barrier, *_), (last, _) = spy.calls[-2:]
    assert (stage, last) == (vk.VK_PIPELINE_STAGE_HOST_BIT, "vkEndCommandBuffer")
    assert barrier.dstAccessMask & vk.VK_ACCESS_HOST_READ_BIT


class Transfers:
    """Calling it gives the transfers of ownership that have been recorded since the last call."""

    def __init__(self, device, monkeypatch, nbytes):
        self._spy = Spy(monkeypatch, "batch")
        family, external = device.stream().native.queue_family, 2**32 - 2
        self._names = {(family, external, nbytes): "release", (external, family, nbytes): "acquire"}

    def __call__(self):
        calls, self._spy.calls = self._spy.calls, []
        found = [call[8] for call in calls if call[0] == "vkCmdPipelineBarrier" and call[7]]
        return [
            self._names[each.srcQueueFamilyIndex, each.dstQueueFamilyIndex, each.size]
            for each in found
        ]


def test_shared_memory_is_released_to_other_instances_and_acquired_from_them(device, monkeypatch):
    transfers = Transfers(device, monkeypatch, 1024)
    with hal.spawn(Service) as worker, hal.publish("model", np.ones(128), device=device):
        assert transfers() == ["release"]
        assert hal.attach("model", device=device).numpy().sum() == 128
        assert transfers() == ["acquire"]
        assert worker.call("echo", device.put(np.ones(128))).numpy().sum() == 128
        assert transfers() == ["release", "acquire", "acquire"]  # the loan, and then the result


def test_a_tensor_stays_released_between_loans_unless_its_lender_uses_it(device, monkeypatch):
    tensor = device.put(np.ones(1 << 20, "u1"))
    with hal.spawn(Service) as worker:
        total = functools.partial(worker.call, "evaluate", "x.numpy().sum()", tensor)
        assert total() == total()  # the second moves it to memory that is lent in place
        transfers, streams = Transfers(device, monkeypatch, 1 << 20), Spy(monkeypatch, "streams")
        assert [total() for _ in range(3)] == [1 << 20] * 3
        assert (transfers(), streams.count("vkQueueSubmit")) == ([], 0)
        tensor.fill(2)
        assert transfers() == ["acquire"]
        assert total() == 2 << 20
        assert transfers() == ["release"]
        assert tensor.numpy().sum() == 2 << 20
        assert transfers() == ["acquire"]


def test_small_commands_are_submitted_in_batches_and_large_ones_at_once(device, monkeypatch):
    stream, tensor = device.stream(), device.empty(4 << 20, "u1")
    spy = Spy(monkeypatch, "streams")
    for value in range(200):
        tensor[:64].fill(value, stream=stream)
    assert spy.count("vkQueueSubmit") == 3
    tensor.fill(1, stream=stream)
    assert spy.count("vkQueueSubmit") == 4


def test_streams_reuse_semaphores_which_last_until_the_device_is_idle(backend, monkeypatch):
    streams, devices = Spy(monkeypatch, "streams"), Spy(monkeypatch, "device")
    with hal.open(backend) as device:
        tensor = device.empty(4, "u4")
        for number in range(50):
            tensor.fill(number, stream=device.stream())
            assert tensor.numpy().tolist() == [number] * 4
            device.pool.trim()
        assert devices.count("vkCreateSemaphore") < 10
        assert streams.count("vkDestroySemaphore") + devices.count("vkDestroySemaphore") == 0
    names = [call[0] for call in devices.calls]
    assert names.index("vkDeviceWaitIdle") < names.index("vkDestroySemaphore")


def test_a_replay_is_one_submission_and_records_nothing(device, kernels, monkeypatch):
    stream, tensor = device.stream(), device.zeros(4, "u4")
    with stream.capture() as capture:
        for _ in range(100):
            stream.launch(kernels["step"], 4, writes=tensor, scalars=[0])
    assert not tensor.numpy().any()
    streams, batches = Spy(monkeypatch, "streams"), Spy(monkeypatch, "batch")
    capture.replay()
    assert ([call[0] for call in streams.calls], batches.calls) == (["vkQueueSubmit"], [])


@pytest.mark.parametrize(
    ("variant", "mapped", "flushes"),
    [("vulkan", True, 0), ("vulkan-staged", False, 0), ("vulkan-noncoherent", False, 1)],
)
def test_each_variant_takes_the_path_that_it_is_named_for(
    request, monkeypatch, variant, mapped, flushes
):
    with hal.open(prepare(request, variant)) as device:
        memory, batches = Spy(monkeypatch, "memory"), Spy(monkeypatch, "batch")
        assert_same(device.put(np.arange(5)).numpy(), np.arange(5))
        if device.info.software or not mapped:  # a discrete GPU always stages
            assert batches.count("vkCmdCopyBuffer") == (0 if mapped else 2)
        assert memory.count("vkFlushMappedMemoryRanges") == flushes
        assert memory.count("vkInvalidateMappedMemoryRanges") == flushes


@pytest.mark.parametrize(
    ("call", "result"), [("vkWaitSemaphores", -4), ("vkQueueSubmit", -4), ("vkQueueSubmit", -2)]
)
def test_a_lost_device_is_an_error_and_can_be_opened_again(device, monkeypatch, call, result):
    tensor, other = device.zeros(4, "u4"), device.stream()
    with monkeypatch.context() as patch:
        Spy(patch, "streams", **{call: result})
        with pytest.raises(hal.DeviceLostError, match=r"VK_ERROR_(DEVICE_LOST|OUT_OF).*again"):
            tensor.numpy()
    for attempt in (tensor.numpy, other.synchronize, lambda: device.empty(1, "u1")):
        with pytest.raises(hal.DeviceLostError):
            attempt()
    device.close()
    with hal.open("vulkan") as again:
        assert not again.zeros(4, "u4").numpy().any()


def test_allocations_past_the_devices_limits_are_refused(device, monkeypatch):
    with pytest.raises(hal.OutOfMemoryError, match=r"at most|no room"):
        device.empty(1 << 50, "u1")
    adapter = inner_of(device).hooks.owner._device.adapter
    monkeypatch.setattr(adapter.limits, "maxMemoryAllocationCount", 2)
    tensors = [device.empty(4 << 20, "u1") for _ in range(2)]
    with pytest.raises(hal.OutOfMemoryError, match="allows 2 allocations"):
        device.empty(4 << 20, "u1")
    tensors.pop()
    assert device.empty(8 << 20, "u1").nbytes == 8 << 20


def test_a_driver_that_is_out_of_memory_leaves_nothing_behind(device, monkeypatch):
    with monkeypatch.context() as patch:
        Spy(patch, "memory", vkAllocateMemory=-2)
        with pytest.raises(hal.OutOfMemoryError, match="no room for 256 bytes"):
            device.empty(1, "u1")
    assert not device.zeros(1, "u1").numpy().any()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (glsl("", size="local_size_x = 1024, local_size_y = 1024"), "invocations in a workgroup"),
        (glsl("shared float tile[1000000];", "tile[0] = 1;"), "4,000,000 bytes of shared memory"),
        (glsl("layout(push_constant) uniform P { float a[1000]; };"), "push constants"),
        (
            glsl(
                "#extension GL_KHR_shader_subgroup_basic : require\n"
                "#extension GL_NV_shader_sm_builtins : require\n"
                "layout(binding = 0) buffer B { uint a; };",
                "a = gl_SMIDNV;",
            ),
            "needs SPIR-V capability 5373, SPV_NV_shader_sm_builtins",
        ),
    ],
)
def test_a_kernel_past_the_devices_limits_is_refused(device, source, message):
    with pytest.raises(ValueError, match=message):
        device.kernel(glsl=source)


def test_a_launch_past_the_devices_limits_is_refused(device, kernels):
    limits, stream = inner_of(device).limits, device.stream()
    tensor = device.zeros(4, "u4")
    with pytest.raises(ValueError, match="larger workgroups"):
        stream.launch(
            kernels["step"], (1, limits.max_workgroups[1] + 1), writes=tensor, scalars=[1]
        )
    if limits.max_binding_bytes < 1 << 30:
        huge = device.empty(limits.max_binding_bytes // 4 + 1, "u4")
        with pytest.raises(ValueError, match="slices"):
            stream.launch(kernels["step"], 1, writes=huge, scalars=[1])


def test_a_kernel_that_runs_past_its_tensor_harms_no_other(device):
    source = glsl("layout(binding = 0) buffer B { uint a[]; };", "a[gl_GlobalInvocationID.x] = 1;")
    tensor, neighbour = device.zeros(64, "u4"), device.zeros(1000, "u4")
    device.stream().launch(device.kernel(glsl=source), 5000, writes=tensor)
    assert tensor.numpy().all()
    assert not neighbour.numpy().any()


def test_kernels_use_small_and_large_number_types(device):
    source = glsl(
        """#extension GL_EXT_shader_explicit_arithmetic_types : require
        layout(binding = 0) readonly buffer A { uint8_t a[]; };
        layout(binding = 1) readonly buffer B { float16_t b[]; };
        layout(binding = 2) buffer C { double c[]; };
        layout(push_constant) uniform P { bool on; int64_t large; };""",
        "uint i = gl_GlobalInvocationID.x; if (on) c[i] = double(a[i]) + double(b[i]) + large;",
    )
    a, b, c = device.put([np.array([1, 2, 255], "u1"), np.full(3, 0.5, "f2"), np.zeros(3)])
    kernel = device.kernel(glsl=source)
    device.stream().launch(kernel, 3, reads=[a, b], writes=c, scalars=[np.True_, 1 << 40])
    assert (c.numpy() - (1 << 40)).tolist() == [1.5, 2.5, 255.5]


@pytest.mark.parametrize("start", [0, 1])
def test_one_tensor_may_be_two_written_buffers_at_any_offset(device, start):
    buffers = (
        "layout(binding = 0) buffer O { uint o[]; }; layout(binding = 1) buffer A { uint a[]; };"
    )
    kernel = device.kernel(glsl=glsl(buffers, "uint i = gl_GlobalInvocationID.x; o[i] = 2 * a[i];"))
    tensor, stream = device.put(np.ones(8, "u4")), device.stream()
    stream.launch(kernel, 4, writes=[tensor[start : start + 4]] * 2)
    assert tensor[start : start + 5].numpy().tolist() == [2, 2, 2, 2, 1]
    if inner_of(device).limits.alignment > 4:
        with pytest.raises(ValueError, match="overlap"):
            stream.launch(kernel, 4, writes=[tensor[:4], tensor[1:5]])


def test_a_written_slice_that_ends_inside_a_word_is_bound_apart_from_its_neighbours(device):
    source = glsl(
        """#extension GL_EXT_shader_explicit_arithmetic_types : require
        layout(binding = 0) buffer A { uint8_t a[]; };""",
        "a[gl_GlobalInvocationID.x] = uint8_t(1);",
    )
    tensor = device.zeros(8, "u1")
    with hook_calls("copy") as copies:
        device.stream().launch(device.kernel(glsl=source), 8, writes=tensor[:5])
    assert (len(copies), tensor.numpy().tolist()) == (2, [1] * 5 + [0] * 3)


def test_a_kernel_that_follows_addresses_needs_an_index_table(device, kernels):
    with pytest.raises(ValueError, match="index table"):
        device.stream().launch(kernels["step_all"], 1, writes=device.zeros(2, "u8"), scalars=[0, 0])


def test_spirv_that_is_too_new_is_named_as_such(device):
    code = compile_glsl(Source(text=glsl(""), name="k"))
    with pytest.raises(ValueError, match=r"SPIR-V 1\.6.*vulkan1\.2"):
        device.kernel(spirv=code[:5] + b"\6" + code[6:])


def test_malformed_spirv_never_reaches_the_driver(device, monkeypatch):
    text = glsl("layout(binding = 0) buffer B { float a; };", "a = a + a;")
    code = compile_glsl(Source(text=text, name="k"))
    add_floats, add_ints = (np.uint32(5 << 16 | op).tobytes() for op in (129, 128))
    device.kernel(spirv=code)
    spy = Spy(monkeypatch, "device")
    for damaged in (b"", b"#version 450\n" * 4, code[:-4], code.replace(add_floats, add_ints)):
        with pytest.raises(ValueError, match="malformed"):
            device.kernel(spirv=damaged)
    with pytest.raises(ValueError, match="spirv= or glsl= or slang=, but this one has python="):
        device.kernel(python=print)
    assert spy.calls == []


def test_ctrl_c_gets_into_a_wait_in_the_driver(device, monkeypatch, assert_ctrl_c_ends):
    stream = device.stream()
    device.zeros(4, "u4", stream=stream)
    backend_stream = inner_of(stream).timeline.handle
    reached = backend_stream.reached
    with monkeypatch.context() as patch:  # a value that the semaphore never gets
        patch.setattr(backend_stream, "reached", lambda value, limit: reached(value + 1, limit))
        with pytest.raises(TimeoutError):
            stream.synchronize(0.01)
        assert_ctrl_c_ends(stream.synchronize)
    stream.synchronize()


def test_importing_memory_leaks_no_descriptor(device):
    hooks = inner_of(device).hooks
    memory = hooks.hal_alloc(4096, "device", True)
    export = hooks.hal_export(memory)
    before = open_descriptors()
    for imported in [hooks.hal_import(export) for _ in range(3)]:
        hooks.hal_free(imported)
    assert open_descriptors() == before
    hooks.hal_free(memory)


def test_a_software_driver_is_used_only_when_asked_for(device):
    is_all_software = all(info.software for info in hal.devices() if info.backend == "vulkan")
    with hal.open() as default:
        assert default.info.backend == ("shm" if is_all_software else "vulkan")


WITHOUT = {
    "loader": """
        import vulkan._vulkancache as cache
        class Unloadable:
            def dlopen(self, name): raise OSError(name)
        cache.ffi = Unloadable()
        del sys.modules["vulkan"], sys.modules["vulkan._vulkan"]
    """,
    "driver": """
        os.environ["VK_DRIVER_FILES"] = os.environ["VK_ICD_FILENAMES"] = "/no/such.json"
    """,
}


@pytest.mark.parametrize("missing", WITHOUT)
def test_with_no_loader_or_driver_the_error_names_the_packages(backend, missing):
    code = """
        print(hal.open().info.id)
        try:
            hal.open("vulkan")
        except hal.BackendUnavailableError as error:
            print(error)
    """
    default, message = run_python(WITHOUT[missing] + code).splitlines()
    assert default == "shm:0"
    for word in (missing, "libvulkan1", "mesa-vulkan-drivers"):
        assert word in message


def test_a_process_may_exit_with_work_in_flight(backend):
    code = """
        from hal.testing.kernels import Kernels
        device = hal.open("vulkan")
        stream, tensor = device.stream(), device.zeros(1 << 20, "u4")
        kernel = Kernels(device)["step"]
        for _ in range(20):
            stream.launch(kernel, 1 << 20, writes=tensor, scalars=[1])
        print("leaving")
    """
    assert run_python(code) == "leaving\n"


def test_a_wrong_switch_is_a_config_error(backend, monkeypatch):
    monkeypatch.setenv("HAL_VULKAN_STAGING", "maybe")
    with pytest.raises(hal.ConfigError, match="HAL_VULKAN_STAGING must be 1 or 0, not 'maybe'"):
        hal.open(backend)


GIB, MIB = 1 << 30, 1 << 20
#: Memory tables in the shapes that real drivers report, as (flags, heap size), and for each kind
#: the type that is wanted and whether it is mapped. 1: local, 2: visible, 4: coherent, 8: cached.
GPUS = {
    "discrete, small window": (
        [(0, 48 * GIB), (1, 24 * GIB), (6, 48 * GIB), (14, 48 * GIB), (7, 246 * MIB)],
        {"device": (1, False), "storage": (1, False), "host": (3, True)},
    ),
    "discrete, resizable window, with debugging types": (
        [
            (0xC1, 16 * GIB),
            (7, 16 * GIB),
            (1, 16 * GIB),
            (6, 32 * GIB),
            (14, 32 * GIB),
            (0xCE, GIB),
        ],
        {"device": (2, False), "storage": (2, False), "host": (4, True)},
    ),
    "integrated, shared cache": (
        [(1, 12 * GIB), (7, 12 * GIB), (15, 12 * GIB), (0x21, 12 * GIB)],
        {"device": (2, True), "storage": (0, False), "host": (2, True)},
    ),
    "integrated, uncached": (
        [(1, 4 * GIB), (6, 8 * GIB), (7, 4 * GIB), (14, 8 * GIB)],
        {"device": (0, False), "storage": (0, False), "host": (3, True)},
    ),
    "phone, cached or coherent": (
        [(7, 8 * GIB), (11, 8 * GIB), (0x11, 8 * GIB)],
        {"device": (0, False), "storage": (0, False), "host": (1, True)},
    ),
}


@pytest.mark.parametrize("gpu", GPUS)
def test_each_kind_gets_the_right_memory_type(gpu):
    types = pytest.importorskip("plughal_vulkan.memory_types")
    rows, expected = GPUS[gpu]
    table = [types.MemoryType(number, *row) for number, row in enumerate(rows)]
    best = {kind: types.candidates(table, kind)[0] for kind in expected}
    found = {kind: (each.number, types.is_mapped(each, kind, False)) for kind, each in best.items()}
    assert found == expected


def storing_a_matrix(width):
    return glsl(
        """#extension GL_KHR_cooperative_matrix : require
        #extension GL_KHR_memory_scope_semantics : require
        layout(constant_id = 0) const uint SIDE = 16;
        layout(binding = 0) buffer B { float a[]; };""",
        """coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator> sum =
            coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator>(2.0);
        coopMatStore(sum, a, 0, SIDE, gl_CooperativeMatrixLayoutRowMajor);""",
        f"local_size_x = {width}",
    )


def test_cooperative_matrices_get_full_subgroups(device, monkeypatch):
    """Before SPIR-V 1.6 they must be asked for. A driver without the feature refuses the kernel."""
    width = device.limits.subgroup_size
    if "cooperative_matrix" not in device.features:
        with pytest.raises(ValueError, match="cooperativeMatrix"):
            device.kernel(glsl=storing_a_matrix(width))
        return
    side, spy = 8 if device.info.software else 16, Spy(monkeypatch, "kernels")
    kernel = device.kernel(glsl=storing_a_matrix(width), constants={"SIDE": side})
    (info,) = [call[4] for call in spy.calls if call[0] == "vkCreateComputePipelines"]
    assert info.stage.flags == spy.real.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT
    device.stream().launch(kernel, width, writes=(out := device.zeros(side * side, "f4")))
    assert (out.numpy() == 2).all()
    with pytest.raises(ValueError, match=f"multiple of {width}"):
        device.kernel(glsl=storing_a_matrix(width + 1), constants={"SIDE": side})


def test_timestamps_of_different_submissions_are_made_comparable(backend, monkeypatch):
    from plughal_vulkan.api import text

    spy = Spy(monkeypatch, "device")
    with hal.open(backend) as device:
        offered = inner_of(device).hooks.owner._device.adapter.extensions
    (info,) = [call[2] for call in spy.calls if call[0] == "vkCreateDevice"]
    enabled = set(map(text, info.ppEnabledExtensionNames[0 : info.enabledExtensionCount]))
    assert {name for name in offered if name.endswith("_calibrated_timestamps")} <= enabled


def test_buffers_and_uniform_blocks_are_limited_together(device, monkeypatch):
    limits = inner_of(device).hooks.owner._device.adapter.limits
    monkeypatch.setattr(limits, "maxPerStageResources", 1)
    both = "layout(binding = 0) uniform U { uint u; }; layout(binding = 1) buffer B { uint b; };"
    with pytest.raises(ValueError, match="2 buffers and uniform blocks"):
        device.kernel(glsl=glsl(both, "b = u;"))
