"""What the conformance suite leaves out of the cuda backend, on a GPU or on the simulator."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import hal
from hal._facade import inner_of
from hal.plugin import Export
from hal.testing.borrower import Borrower
from hal.testing.comparing import assert_same
from hal.testing.suite.test_exchange import contents
from hal.testing.watching import hook_calls
from support import cuda_kernels
from support.pages import code_of
from support.processes import TESTS, background_python, wait_until
from support.variants import VARIANTS, prepare

ROOT = TESTS.parent
MIB = 1 << 20


@pytest.fixture(params=[pytest.param(v, marks=VARIANTS[v].marks) for v in ("cuda-sim", "cuda")])
def backend(request):
    return prepare(request, request.param)


def python(*arguments, cwd=None):
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=100)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_it_is_the_default_backend(backend):
    with hal.open() as device:
        assert device.info.id == "cuda:0"


def test_every_type_of_scalar_arrives_in_any_order_of_parameters(device):
    scalars = [True, -2, 3.5, -4, 1 << 40, 255, -1e300, 65535, -(1 << 40), (1 << 32) - 1]
    out = device.empty(10, "f8")
    device.stream().launch(device.kernel(cuda=cuda_kernels.SCALARS), 1, writes=out, scalars=scalars)
    assert out.numpy().tolist() == scalars


@pytest.mark.parametrize("start", [0, 1, 4])
def test_a_slice_that_is_misaligned_for_its_parameter_is_moved(device, start):
    tensor = device.put(expected := np.arange(20, dtype="f4"))
    kernel = device.kernel(cuda=cuda_kernels.SWAP)
    with hook_calls("copy") as copies:
        device.stream().launch(kernel, 3, writes=tensor[start : start + 12])
    expected[start : start + 12] = expected[start : start + 12].reshape(3, 4)[:, ::-1].ravel()
    assert_same(tensor.numpy(), expected)
    assert len(copies) == (2 if start % 4 else 0)


@pytest.mark.parametrize("size", [(1, 1, 1), (1000, 1, 1), (33, 9, 1), (1, 1, 300), (2, 70_000, 1)])
def test_blocks_cover_any_launch_within_the_kernels_bounds(device, size):
    out = device.zeros(size[::-1], "u1")
    kernel = device.kernel(cuda=cuda_kernels.MARK, entry="mark<unsigned char>")
    device.stream().launch(kernel, size, writes=out, scalars=size)
    assert out.numpy().all()


BAD_LAUNCHES = {
    "4, writes=f8, scalars=ones[:9]": (ValueError, r"scalars are \(bool a, int8 b, float32 c"),
    "4, writes=f8, scalars=[1, 128, *ones[2:]]": (ValueError, "do not fit"),
    "4, writes=f8, scalars=[1, 0.5, *ones[2:]]": (ValueError, "do not fit"),
    "4, reads=f8, scalars=ones": (ValueError, r"writes \['out'\]"),
    "4, writes=f8.view('i8'), scalars=ones": (TypeError, "holds float64"),
    "(1, 1, 1 << 16), writes=f8, scalars=ones": (ValueError, "allows"),
}


@pytest.mark.parametrize("arguments", BAD_LAUNCHES)
def test_a_launch_that_does_not_fit_the_parameters_is_refused(device, arguments):
    error, message = BAD_LAUNCHES[arguments]
    names = {"f8": device.zeros(10, "f8"), "ones": [1] * 10, "stream": device.stream()}
    names["kernel"] = device.kernel(cuda=cuda_kernels.SCALARS)
    with pytest.raises(error, match=message):
        eval(f"stream.launch(kernel, {arguments})", names)
    names["stream"].synchronize()


KERNEL = "__global__"  # kept apart, since these are not meant to compile
BAD_KERNELS = [
    (f"{KERNEL} void f() {{\n  nothing = 1;\n}}", None, r'kernel\(2\).*"nothing" is undefined'),
    (f"{KERNEL} void f() {{}}\n{KERNEL} void g() {{}}", None, "has f, g. Name one with entry="),
    (f"// {KERNEL} void f() {{}}", None, "has none"),
    (f"{KERNEL} void f() {{}}", "g", '"g" is undefined'),
    (f"{KERNEL} void f(dim3 v) {{}}", None, "Parameter 0 of f"),
    (f"#define HAL_BLOCK 64, 32\n{KERNEL} void f() {{}}", None, "from 1 to 1024 threads"),
    (f"#define HAL_BLOCK -1\n{KERNEL} void f() {{}}", None, r"HAL_BLOCK is \(-1, 1, 1\)"),
    (f"{KERNEL} void f() {{}}\0", None, "NUL"),
]


@pytest.mark.parametrize(("source", "entry", "message"), BAD_KERNELS)
def test_a_bad_kernel_is_refused_with_the_reason(device, source, entry, message):
    with pytest.raises(ValueError, match=message):
        device.kernel(cuda=source, entry=entry)


def test_a_kernel_is_compiled_once_and_a_damaged_cache_is_ignored(device, tmp_path, monkeypatch):
    from plughal_cuda import api

    compiled, compile_program = [], api.compile_program
    monkeypatch.setattr(
        api, "compile_program", lambda *a: compiled.append(a) or compile_program(*a)
    )
    monkeypatch.setenv("HAL_CUDA_CACHE", str(tmp_path / "cache"))

    def compilations(source=cuda_kernels.SWAP):
        tensor = device.put(np.arange(4, dtype="f4"))
        device.stream().launch(device.kernel(cuda=source), 1, writes=tensor)
        assert tensor.numpy().tolist() == [3, 2, 1, 0]
        return len(compiled)

    assert (compilations(), compilations()) == (1, 1)
    (file,) = (tmp_path / "cache").iterdir()
    file.write_bytes(file.read_bytes()[:-100])
    assert (compilations(), compilations()) == (2, 2)
    assert compilations("\ufeff" + cuda_kernels.SWAP.replace("\n", "\r\n")) == 3
    monkeypatch.setenv("HAL_CUDA_CACHE", str(file / "no folder"))
    assert compilations() == 4


def test_running_out_of_memory_leaves_the_device_usable(device):
    with pytest.raises(hal.OutOfMemoryError, match=f"cuda:0 .* {1 << 45:,} bytes"):
        device.empty(1 << 45, "u1")
    for kind in ("device", "host"):
        for is_exportable in (False, True):
            with pytest.raises(hal.OutOfMemoryError):
                inner_of(device).hooks.hal_alloc(1 << 64, kind, is_exportable)
    assert device.put(np.ones(3)).numpy().sum() == 3


def test_two_devices_share_a_bundles_registration(device, backend):
    expected = np.arange(MIB, dtype="f8")
    with hal.publish("weights", expected), hal.open(backend) as twin:
        array = hal.attach("weights")
        tensors = [each.put(array) for each in (twin, device)]
        assert_same(tensors[0].numpy(), expected)
    tensors[1].fill(0)
    tensors[1].write(array)
    assert_same(tensors[1].numpy(), expected)


POISONED = """
import hal, pytest
from support import cuda_kernels
with hal.open("cuda") as device:
    stream, tensor = device.stream(), device.zeros(4, "u8")
    stream.launch(device.kernel(cuda=cuda_kernels.STRAY), 1, reads=tensor)
    for use in (stream.synchronize, tensor.numpy, lambda: device.zeros(1, "u1")):
        with pytest.raises(hal.DeviceLostError, match="out of bounds.*start another"):
            use()
with pytest.raises(hal.DeviceLostError):
    hal.open("cuda").zeros(1, "u1").numpy()
"""


def test_a_stray_access_loses_the_device_for_the_whole_process(backend):
    python("-c", POISONED, cwd=ROOT / "tests")


FORKED = """
import os, warnings, numpy as np, hal, pytest
warnings.simplefilter("ignore", DeprecationWarning)
with hal.open("cuda") as device, hal.publish("weights", np.ones(1 << 20)):
    tensor, event = device.put(array := hal.attach("weights")), device.stream().record()
    if not (pid := os.fork()):
        with pytest.raises(hal.ClosedError, match="forked.*hal.spawn"):
            tensor.numpy()
        with pytest.raises(hal.BackendUnavailableError, match="forked.*hal.spawn"):
            hal.open("cuda")
        del tensor, event
        device.close()
        os._exit(int(array.sum() != 1 << 20))
    assert os.waitpid(pid, 0)[1] == 0
    assert tensor.numpy().all()
"""


def test_a_forked_child_is_told_why_it_cannot_use_the_gpu(backend):
    python("-c", FORKED)


def test_a_thread_that_outlives_the_main_one_opens_the_gpu(backend):
    late = (
        "lambda: threading.main_thread().join() or print(hal.open('cuda').zeros(1, 'u1').numpy())"
    )
    assert (
        python("-c", f"import hal, threading; threading.Thread(target={late}).start()") == "[0]\n"
    )


def test_a_server_borrows_and_lets_go_before_the_memory_is_freed(device):
    code = "from hal.testing.borrower import Borrower; hal.serve(Borrower(), 'service')"
    with background_python(code) as server:
        with hal.connect("service", timeout=60) as client, hook_calls("export_event") as events:
            tensors = [device.zeros(count, "u4") for count in (4, MIB)]
            for value in (1, 2, 3):
                for tensor in tensors:
                    tensor.fill(value)
                    assert set(client.call("swap", tensor, 9)) == {value}
                    assert set(client.call("echo", tensor).numpy()) == {9}
        device.close()
        server.terminate()
        assert (server.wait(), events) == (0, [])  # a client's event might never complete


def test_a_lender_may_close_its_device_before_its_worker_ends(device, spawn):
    """The worker must have destroyed its copy of the lender's event by then."""
    worker = spawn(Borrower)
    with hook_calls("export_event") as events:
        for count in (0, 4, 0):
            busy, tensor = device.zeros(4, "u4"), device.zeros(count, "u4")
            worker.call("keep", busy)
            busy.fill(1)
            worker.call("keep", tensor)
    engine = inner_of(device)
    with hook_calls("close") as closes:
        device.close()
        wait_until(lambda: worker.call("echo", None) or engine.tidy() or closes)
    assert events


IMPORTER = """
from hal.plugin import Export
from hal.testing.suite.test_exchange import contents, run
with hal.open("cuda") as device:
    hooks, held = hal._facade.inner_of(device).hooks, []
    for line in sys.stdin:
        try:
            print(eval(line), flush=True)
        except hal.HalError as error:
            print(type(error).__name__, flush=True)
    for memory in held:
        hooks.hal_free(memory)
"""


def test_an_export_has_several_importers_for_as_long_as_its_exporter_lives(device):
    def ask(process, expression):
        print(expression, file=process.stdin, flush=True)
        return process.stdout.readline().strip()

    hooks = inner_of(device).hooks
    with background_python(IMPORTER) as exporter, background_python(IMPORTER) as writer:
        ask(exporter, "held.append(hooks.hal_alloc(4096, 'device', True))")
        export = Export(bytes.fromhex(ask(exporter, "hooks.hal_export(held[0]).token.hex()")))
        ask(writer, f"held.append(hooks.hal_import(Export({export.token!r})))")
        first, second = hooks.hal_import(export), hooks.hal_import(export)
        assert first.address == second.address  # CUDA counts the opens of one context
        hooks.hal_free(first)
        ask(writer, "run(hooks, hooks.hal_fill, held[0], 0, 4096, 0x05050505)")
        assert set(contents(hooks, second, 4096)) == {5}
        hooks.hal_free(second)
        ask(writer, "hooks.hal_free(held.pop())")
        exporter.kill()
        exporter.wait()
        assert ask(writer, f"hooks.hal_import(Export({export.token!r}))") == "CorruptDataError"


def test_a_process_cannot_import_its_own_export(device):
    hooks = inner_of(device).hooks
    memory = hooks.hal_alloc(4096, "device", True)
    with pytest.raises(hal.CorruptDataError, match="same process"):
        hooks.hal_import(hooks.hal_export(memory))
    hooks.hal_free(memory)


@pytest.mark.in_kernels
def test_the_examples_in_cuda_c_match_numpy(backend, tmp_path, monkeypatch):
    monkeypatch.setitem(os.environ, "HAL_BACKEND", backend)
    printed = python(ROOT / "tests/golden/image_filter.py", cwd=tmp_path)
    assert re.search("on cuda:0.*Every pixel matches NumPy's", printed, re.S)
    printed = python(ROOT / "examples/digit_reader.py")
    assert re.search("On cuda:0.*Every result matches NumPy's", printed, re.S)


def test_one_setting_moves_the_docs_to_cuda(backend, monkeypatch):
    monkeypatch.setitem(os.environ, "HAL_BACKEND", backend)
    pages = ("devices", "streams", "kernels", "transfers", "operators", "references")
    python("-c", "".join(code_of(ROOT / f"docs/{page}.md") for page in pages))


@pytest.mark.in_kernels
def test_a_file_with_macros_constants_a_vector_and_dynamic_shared_memory(device, tmp_path):
    (path := tmp_path / "reverse.cu").write_text(cuda_kernels.REVERSE)
    (header := tmp_path / "items.h").write_text("using ITEM = TYPE;")
    options = {"defines": {"TYPE": "float"}, "constants": {"HAL_BLOCK": 4, "OFFSET": 0.5}}
    kernel, stream = device.kernel(cuda=path, **options), device.stream()
    assert (kernel.workgroup, [p.name for p in kernel.parameters]) == ((4, 1, 1), ["items", "line"])
    given = {"writes": {"items": (items := device.put(np.arange(4, dtype="f4")))}, "groups": 1}
    for nbytes in (16, device.limits.max_shared_bytes):
        stream.launch(kernel, **given, scalars={"line": (2, 1)}, shared_bytes=nbytes)
    assert items.numpy().tolist() == [4.5, 8.5, 12.5, 16.5]
    with pytest.raises(ValueError, match="shared memory"):
        stream.launch(kernel, **given, scalars=[2, 1], shared_bytes=nbytes + 1)
    with pytest.raises(ValueError, match="macro OFSET, which is never used"):
        device.kernel(cuda=path, constants={"OFSET": 1})
    header.write_text("\nusing ITEM = oops;")
    with pytest.raises(ValueError, match=r"items\.h\(2\)"):
        device.kernel(cuda=path, **options)


def test_workgroups_cannot_be_counted_without_a_fixed_block(device):
    kernel = device.kernel(cuda=cuda_kernels.SWAP)
    with pytest.raises(ValueError, match="define HAL_BLOCK"):
        device.stream().launch(kernel, groups=1, writes=device.zeros(4, "f4"))
