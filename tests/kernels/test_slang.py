"""One Slang source on shm, Vulkan and CUDA."""

import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import threading

import numpy as np
import pytest

import hal
from support.processes import TESTS, run_python
from support.variants import parameters

ROOT = TESTS.parent
pytestmark = [
    pytest.mark.slang,
    pytest.mark.skipif(not importlib.util.find_spec("slangpy"), reason="slangpy is not installed"),
    pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler"),
]


def on(*names):
    return pytest.mark.parametrize("backend", parameters(names), indirect=True)


runs = on("shm", "vulkan", "cuda-sim", "cuda")

SAXPY = """
[shader("compute")] [numthreads(64, 1, 1)]
void saxpy(uint3 id: SV_DispatchThreadID, RWStructuredBuffer<float> y, uniform float scale,
           StructuredBuffer<float> unused, StructuredBuffer<float> x) {
    uint count, stride;
    y.GetDimensions(count, stride);
    if (id.x < count) y[id.x] += scale * x[id.x];
}"""
EVERYTHING = """
struct Item { float3 place; float weight; int2 cell; };
struct Settings { float2x3 m; int steps[2]; };
struct Layer { StructuredBuffer<float> weights; double gain; };
struct Range { float low, high; };
[vk::constant_id(3)] const int K = 2;
[SpecializationConstant]
const float F = 1.5;
extern static const uint WIDTH = 8;
StructuredBuffer<Item> items;
[[vk::binding(4, 1)]] RWByteAddressBuffer raw;
uniform float3 shift;
uniform bool flag;
ConstantBuffer<Settings> settings;
ParameterBlock<Layer> layer;
[shader("compute")] [numthreads(WIDTH, 2, 1)]
void main(uint3 id: SV_DispatchThreadID, StructuredBuffer<half> x, RWStructuredBuffer<float> y,
          uniform bool other, uniform int2 pair, uniform float2x2 r, uniform Range range) {
    if (any(id != 0)) return;
    float2 a = mul(settings.m, shift), b = mul(r, float2(1, 10));
    float all[] = {
        a.x, a.y, b.x, b.y, items[1].weight + items[1].cell.y, K * F + EXTRA, x[1] + pair.y,
        settings.steps[1] + float(layer.weights[0] * layer.gain), flag && !other ? range.high : 0};
    for (int i = 0; i < 9; i++) y[i] = all[i];
    raw.Store(4, WIDTH);
}"""


def entry(body, declarations="", name="go"):
    return f"""{declarations}
    [shader("compute")] [numthreads(4, 2, 1)]
    void {name}(uint3 id: SV_DispatchThreadID, RWStructuredBuffer<uint> y) {{ {body} }}"""


def run(device, kernel, size=1, count=1, **arguments):
    out = device.zeros(count, "u4")
    device.stream().launch(kernel, size, writes=out, **arguments)
    return out.numpy().tolist()


@on("shm", "vulkan", "cuda-sim", "cuda", "shm-isolated", "vulkan-isolated", "cuda-sim-isolated")
def test_one_source_runs_everywhere(device):
    kernel, stream = device.kernel(slang=SAXPY), device.stream()
    assert (kernel.form, kernel.workgroup) == ("slang", (64, 1, 1))
    x, y = device.put(np.arange(300_001, dtype="f4")), device.full(300_001, 1, "f4")
    stream.launch(kernel, y.size, reads=[x[:0], x], writes=y, scalars=[2])
    with stream.capture() as capture:
        stream.launch(kernel, y.size, reads={"x": x, "unused": x}, writes=y, scalars={"scale": 0.5})
    capture.replay()
    stream.launch(kernel, groups=device.full(1, 0, "u4"), reads=[x, x], writes=y, scalars=[9])
    np.testing.assert_array_equal(y.numpy(), 1 + 2.5 * np.arange(300_001))


def everything(device):
    return device.kernel(slang=EVERYTHING, constants={3: -4, "WIDTH": 4, "EXTRA": 0.25})


@runs
def test_every_target_takes_the_same_parameters(device):
    kernel = everything(device)
    assert kernel.workgroup == (4, 2, 1)
    assert [(c.name, c.value) for c in kernel.constants] == [("K", -4), ("F", 1.5), ("WIDTH", 4)]
    assert [f"{each.given_as[0]} {each.name} {each.dtype}" for each in kernel.parameters] == [
        *("r items None", "r layer.weights float32", "r x float16", "w raw None", "w y float32"),
        *("s shift float32", "s flag bool", "s settings.m float32", "s settings.steps int32"),
        *("s layer.gain float64", "s other bool", "s pair int32", "s r float32"),
        *("s range.low float32", "s range.high float32"),
    ]


@runs
@pytest.mark.in_kernels
def test_every_kind_of_parameter_arrives(device):
    items = np.array([((0, 0, 0), 0, (0, 0)), ((1, 2, 3), 4, (5, 6))], "3f4,f4,2i4")
    reads = device.put([items, np.array([3], "f4"), np.array([0, 0.5], "f2")])
    raw, y, m = device.zeros(2, "u4"), device.zeros(9, "f4"), np.arange(6).reshape(2, 3)
    scalars = {"shift": (1, 10, 100), "flag": True, "m": m, "steps": (0, 7), "gain": 2}
    scalars |= {"other": False, "pair": (0, 8), "r": [[1, 2], [3, 4]], "low": 0, "high": 9}
    for given in (scalars, list(scalars.values())):
        y.fill(0)
        device.stream().launch(everything(device), 1, reads=reads, writes=[raw, y], scalars=given)
        assert y.numpy().tolist() == [210, 543, 21, 43, 10, -5.75, 8.5, 13, 9]
    assert raw.numpy().tolist() == [0, 4]


@runs
def test_column_major_matrices_and_vectors_of_bools_arrive(device):
    kernel = device.kernel(
        slang="""
        struct Pose { column_major float2x3 m[2]; float2x2 r; };
        ConstantBuffer<Pose> pose;
        [shader("compute")] [numthreads(1, 1, 1)]
        void go(RWStructuredBuffer<uint> y, uniform column_major float3x2 n, uniform bool2 b,
                uniform double d) {
            y[0] = uint(pose.m[1][0][2]); y[1] = uint(pose.r[0][1]); y[2] = uint(n[1][0]);
            y[3] = b.y ? uint(d) : 0;
        }"""
    )
    m, n = np.arange(12).reshape(2, 2, 3), np.arange(6).reshape(3, 2)
    scalars = {"m": m, "r": [[1, 2], [3, 4]], "n": n, "b": (False, True), "d": 7}
    assert run(device, kernel, 1, 4, scalars=scalars) == [m[1, 0, 2], 2, n[1, 0], 7]


@on("vulkan")
def test_uniform_data_that_a_launch_would_misplace_is_refused(device):
    pushed = "[[vk::push_constant]] ConstantBuffer<P>"
    for declarations, message in {
        f"struct P {{ uint a; [[vk::offset(16)]] uint b; }}; {pushed} p;": r"'p\.b' is not where",
        f"struct P {{ uint b; }}; {pushed} p; {pushed} q;": "two blocks of push constants",
        "cbuffer p { uint a: packoffset(c1); uint b; }": r"'p\.b' is not where",
    }.items():
        body = "y[0] = b;" if "cbuffer" in declarations else "y[0] = p.b;"
        with pytest.raises(ValueError, match=message):
            device.kernel(slang=entry(body, declarations))


@runs
def test_every_invocation_runs_once(device):
    source = entry(
        "counts[(id.z * 10 + id.y) * 400 + id.x].add(1);",
        "RWStructuredBuffer<Atomic<uint>> counts;",
    )
    counts, stream = device.zeros((7, 10, 400), "u4"), device.stream()
    kernel = device.kernel(slang=source)
    for groups in ((100, 5, 7), device.put(np.array([100, 5, 7], "u4"))):
        stream.launch(kernel, groups=groups, writes=[counts, device.zeros(1, "u4")])
    assert set(counts.numpy().flat) == {2}


BAD_LAUNCHES = {
    "reads=[x], writes=x, scalars=[1]": (ValueError, r"reads \['unused', 'x'\] and writes \['y'\]"),
    "reads=[x, x.view('i4')], writes=x, scalars=[1]": (
        TypeError,
        "'x' at position 2 holds float32",
    ),
    "reads=[x, x], writes=x": (ValueError, "float32 scale"),
    "reads=[x, x], writes=x, scalars={'scal': 1}": (ValueError, "Did you mean 'scale'"),
}


@runs
def test_launches_get_the_same_checks(device):
    names = {"s": device.stream(), "k": device.kernel(slang=SAXPY), "x": device.zeros(4, "f4")}
    for arguments, (error, message) in BAD_LAUNCHES.items():
        with pytest.raises(error, match=message):
            eval(f"s.launch(k, 4, {arguments})", names)


@runs
def test_what_cannot_be_compiled_or_bound_is_refused_even_with_a_python_form(device):
    for source, message in {
        entry("\noops;"): r"(?s)does not compile.*undefined identifier.*kernel.slang:4",
        "void f() {}": "no entry point",
        entry("") + entry("", name="other"): r"\['go', 'other'\]",
        entry("image[id.xy] = 1;", "RWTexture2D<float> image;"): "'image' .*texture2D",
        entry("", "StructuredBuffer<bool> flags;"): "'flags' hold a bool",
        entry("", "extern static const int N;"): "N has no default",
    }.items():
        with pytest.raises(ValueError, match=message):
            device.kernel(slang=source, python=print)
    with pytest.raises(ValueError, match=r"cannot have parameters, as f\(x\)"):
        device.kernel(slang=entry("y[0] = f(1);"), defines={"f(x)": "x"})
    with pytest.raises(ValueError, match=r"no constant 'k'.*Did you mean 'K'"):
        device.kernel(slang=entry("", "[vk::constant_id(0)] const int K = 1;"), constants={"k": 1})


@on("vulkan")
def test_constants_are_found_however_they_are_declared(device):
    declarations = """
        [[vk::constant_id(0)]] static const uint A = 0;
        layout(constant_id = 1) const uint B = 0;
        [vk::constant_id(2)] // the third
        public const uint C = 0;
        extern const static uint D;
        extern static const uint E = max(0, 1), F = 6;
        static const uint PLAIN = 0;"""
    body = " ".join(f"y[{index}] = {name};" for index, name in enumerate("ABCDEF"))
    source, constants = entry(body, declarations), {"A": 1, 1: 2, "C": 3, "D": 4, "E": 5}
    kernel = device.kernel(slang=source, constants=constants)
    assert run(device, kernel, 1, 6) == [1, 2, 3, 4, 5, 6]
    with pytest.raises(ValueError, match=r"made macros of \['PLAIN'\]"):
        device.kernel(slang=source, constants={**constants, "PLAIN": 1})


@on("cuda-sim", "cuda")
def test_an_entry_points_own_block_holds_a_slice_that_is_misaligned_for_its_vectors(device):
    kernel = device.kernel(
        slang="""
        struct Layer { half bias; StructuredBuffer<float4> x; };
        [shader("compute")] [numthreads(4, 1, 1)]
        void go(uint3 id: SV_DispatchThreadID, RWStructuredBuffer<float> y,
                uniform ParameterBlock<Layer> layer) { y[id.x] = layer.x[0][id.x] + layer.bias; }"""
    )
    x, y = device.put(np.arange(5, dtype="f4")), device.zeros(4, "f4")
    device.stream().launch(kernel, 4, reads=x[1:], writes=y, scalars=[0.5])
    assert y.numpy().tolist() == [1.5, 2.5, 3.5, 4.5]


@on("cuda-sim")
def test_a_struct_that_cuda_would_pad_is_refused(device):
    for fields in ("float a; float4 b;", "float4 b; float a;", "half3 h;"):
        with pytest.raises(ValueError, match="would not lie here as they do in C"):
            device.kernel(slang=entry("", f"struct S {{ {fields} }}; StructuredBuffer<S> s;"))
    source = entry("", "struct S { float z; column_major float2x3 m; };")
    with pytest.raises(ValueError, match=r"column_major matrix 's\.m'"):
        device.kernel(slang=source.replace("> y)", "> y, uniform S s)"))


@runs
def test_files_modules_macros_and_entry_points(device, tmp_path):
    (tmp_path / "lib").mkdir()
    (module := tmp_path / "lib/my-numbers.slang").write_text("public uint five() { return 5; }")
    (tmp_path / "twice.h").write_text("#define TWICE(x) 2 * x")
    text = entry("y[0] = TWICE(five()) + MORE;", 'import my_numbers;\n#include "twice.h"')
    (path := tmp_path / "k.slang").write_text(text + entry("", name="other"), "utf-8-sig")
    options = {"include": tmp_path / "lib", "defines": {"MORE": 1}, "entry": "go"}
    assert run(device, device.kernel(slang=path, **options)) == [11]
    module.write_text("public uint five() { return 50; }")
    assert run(device, device.kernel(slang=path, **options)) == [101]
    module.write_text("\npublic uint five() { return oops; }")
    with pytest.raises(ValueError, match=r"my-numbers.slang:2"):
        device.kernel(slang=path, **options)


@on("vulkan")
@pytest.mark.parametrize(
    "mention",
    [
        "import numbers /* of ours */;",
        "__import numbers;",
        "#define MODULE numbers\nimport MODULE;",
        "import GIVEN;",
        '#include /* ours */ "numbers.slang"',
        '#include \\\n"numbers.slang"',
    ],
)
def test_an_edit_is_seen_however_the_file_is_named(device, tmp_path, mention):
    options = {"include": tmp_path, "defines": {"GIVEN": "numbers"}}
    for value in (5, 6):
        (tmp_path / "numbers.slang").write_text(f"public uint f() {{ return {value}; }}")
        assert run(device, device.kernel(slang=entry("y[0] = f();", mention), **options)) == [value]


BARRIER = entry(
    "s[id.x] = id.x + K; GroupMemoryBarrierWithGroupSync(); y[id.x] = s[3 - id.x];",
    "groupshared uint s[4]; [vk::constant_id(0)] const uint K = 0;",
)


@runs
def test_the_python_form_serves_where_there_are_no_barriers(device):
    def reverse(y, *, K):  # noqa: N803
        y[:] = np.arange(4)[::-1] + K

    kernel = device.kernel(slang=BARRIER, python=reverse, constants={"K": 1})
    assert kernel.form == ("slang" if "barriers" in device.features else "python")
    assert (kernel.workgroup, run(device, kernel, 4, 4)) == ((4, 2, 1), [4, 3, 2, 1])
    if kernel.form == "python":
        with pytest.raises(ValueError, match=r"C\+\+, which has no barriers.*python="):
            device.kernel(slang=BARRIER)


@on("shm")
@pytest.mark.parametrize("missing", ["slangpy", "C\\+\\+ compiler"])
def test_a_missing_compiler_is_named_or_the_python_form_serves(device, monkeypatch, missing):
    if missing == "slangpy":
        monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    else:
        monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(hal.BackendUnavailableError, match=missing):
        device.kernel(slang=entry("y[0] = 1;"))
    kernel = device.kernel(slang=entry("y[0] = 1;"), python=lambda y: y.fill(2))
    assert run(device, kernel) == [2]


@on("shm")
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y[id.x] = 1;", "index 1,0.. of a buffer or an array of 1,000"),
        ("uint3 v = 1; v[y[1] + 3] = 2; y[0] = v.x;", "index 3 of .* 3 elements"),
        ("float2x4 m = 1; m[y[1] + 2][0] = 2; y[0] = uint(m[0][0]);", "index 2 of .* 2 elements"),
        ("y[0] = 7 / y[1];", "divided an integer by zero"),
        ("y[0] = int(y[1] | 1u << 31) / (int(y[2]) - 1);", "divided the least integer by -1"),
    ],
)
def test_a_stray_kernel_fails_its_stream_and_not_the_process(device, body, message):
    with pytest.raises(hal.KernelError, match=message):
        run(device, device.kernel(slang=entry(body)), 1024, 1000)
    assert device.full(1, 3).item() == 3


@on("shm")
def test_signed_arithmetic_wraps(device):
    source = entry("int most = int(y[1]) + 0x7fffffff; y[0] = (most + 1) / 2 + most * 3;")
    assert run(device, device.kernel(slang=source), 1, 2)[0] == 0x3FFFFFFD


@on("shm")
def test_a_long_launch_uses_every_core_even_after_a_fork(device):
    kernel = device.kernel(slang=entry("y[id.x] = id.x;"))
    assert run(device, kernel, 4000, 4000)[-1] == 3999
    helpers = [each for each in threading.enumerate() if each.name == "hal-shm-core"]
    assert len(helpers) == len(os.sched_getaffinity(0)) - 1
    if not (child := os.fork()):
        with hal.open("shm") as own:
            found = run(own, own.kernel(slang=entry("y[id.x] = id.x;")), 4000, 4000)
        os._exit(found != list(range(4000)))
    assert os.waitpid(child, 0)[1] == 0


@on("shm")
def test_a_new_process_loads_no_compiler_for_a_cached_kernel(device):
    source = f"// Nothing to import, or to #include.\n{SAXPY}"
    device.kernel(slang=source)
    run_python(f"""
        import subprocess
        subprocess.run = None
        hal.open("shm").kernel(slang={source!r})
        assert "libslang" not in open("/proc/self/maps").read()
    """)


@runs
def test_the_image_filters_stages_compile(device):
    example = runpy.run_path(ROOT / "examples/image_filter.py")
    assert {kernel.form for kernel in example["kernels_for"](device).values()} == {"slang"}


@runs
@pytest.mark.in_kernels
def test_the_examples_match_numpy(backend, tmp_path):
    def printed(name, *arguments):
        command = [sys.executable, ROOT / "examples" / name, *arguments]
        environment = os.environ | {"HAL_BACKEND": backend}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    assert "as slang.\nEvery pixel matches" in printed("image_filter.py")
    *rows, last = printed("tiled_matmul.py", "--size", "70").splitlines()
    times = {row.split()[2].strip(","): float(row.split()[-2]) for row in rows}
    assert len(times) == 5
    assert times[last.split()[5].strip(".")] == min(times.values())
