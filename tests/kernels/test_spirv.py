"""Reading SPIR-V, and checking launches against it. The Python form runs, so no driver is used."""

import random
import shutil
import struct
import subprocess

import numpy as np
import pytest

import hal
from hal.kernels import tools
from hal.kernels.reflection import reflect
from hal.kernels.spirv import RefusalError
from hal.plugin import Source

pytestmark = [
    pytest.mark.vulkan,
    pytest.mark.skipif(not tools.find_compiler(), reason="glslang is not installed"),
]

SCALE = """
layout(local_size_x = 8, local_size_y = 2) in;
layout(binding = 3) readonly buffer In { float source[]; };
layout(binding = 1) buffer Out { uint count; float target[]; };
layout(push_constant) uniform Scalars { uint n; vec2 range; int steps[2]; };
shared float tile[10];
float twice(float x) { return 2 * x; }
void main() {
    tile[0] = source[gl_GlobalInvocationID.x];
    for (int i = 0; i < steps[1]; i++) target[n] = twice(tile[0]) + range.y;
}
"""


def spirv(body):
    return tools.compile_glsl(Source(text=f"#version 450\n{body}", name="kernel.comp"))


def with_buffer(declaration):
    return spirv(f"layout(local_size_x = 1) in; {declaration} void main() {{}}")


@pytest.mark.parametrize("target", ["vulkan1.0", "vulkan1.1", "vulkan1.2", "vulkan1.3"])
def test_the_interface_is_read_from_every_version(tmp_path, target):
    (tmp_path / "k.comp").write_text(f"#version 450\n{SCALE}")
    command = [tools.find_compiler(), "--target-env", target, "-g", "-o", "k.spv", "k.comp"]
    subprocess.run(command, cwd=tmp_path, check=True, capture_output=True)
    found = reflect((tmp_path / "k.spv").read_bytes(), None)
    assert [(b.binding, b.name, b.writable, b.min_bytes, b.dtype) for b in found.buffers] == [
        (1, "count", True, 4, None),
        (3, "source", False, 0, np.float32),
    ]
    assert (found.entry, found.workgroup, found.shared_bytes) == ("main", (8, 2, 1), 40)
    assert found.scalars.pack(1, 2, 3, 4, -5) == struct.pack("I4xffii", 1, 2, 3, 4, -5)
    assert found.scalar_names[:2] == ("uint32 n", "float32 range[0]")


def test_specialization_constants_have_their_defaults():
    found = reflect(
        spirv("""
            layout(local_size_x = 16, local_size_x_id = 0) in;
            shared float tile[gl_WorkGroupSize.x * 2 + 1];
            void main() { tile[0] = 1; }"""),
        None,
    )
    assert (found.workgroup, found.shared_bytes) == ((16, 1, 1), 132)


@pytest.mark.parametrize(
    ("declaration", "message"),
    [
        ("layout(binding = 2) buffer B { float a; } many[2];", "binding 2, is an array of buffers"),
        ("layout(push_constant) uniform P { float a[99999]; };", "too large"),
    ],
)
def test_what_a_launch_cannot_feed_is_refused(declaration, message):
    with pytest.raises(ValueError, match=message):
        reflect(with_buffer(declaration), None)


@pytest.mark.parametrize(
    "size", ["N >> 1", "N % 7", "1 << N / 4", "N | 1", "-N + 100", "N > 4 ? 9 : 2"]
)
def test_sizes_are_worked_out_from_specialization_constants(size):
    source = f"""layout(constant_id = 0) const int N = 16; layout(local_size_x = 1) in;
        shared int tile[{size}]; void main() {{ tile[0] = 1; }}"""
    expected = 9 if "?" in size else eval(size.replace("/", "//"), {"N": 16})
    assert reflect(spirv(source), None).shared_bytes == 4 * expected


@pytest.mark.parametrize(
    ("member", "shape", "dtype", "message"),
    [
        ("vec3 a[]", (4, 3), "f4", "rows of 3.*vec3"),
        ("vec4 a[]", 6, "f4", "whole elements of 16 bytes"),
        ("uint a[]", 7, "u1", "whole elements of 4 bytes"),
        ("mat3 a", (3, 3), "f4", "36 bytes.*needs 44"),
    ],
)
def test_a_tensor_that_lacks_its_buffers_padding_is_refused(member, shape, dtype, message):
    code = with_buffer(f"layout(binding = 0) buffer B {{ {member}; }};")
    with hal.open("shm") as device:
        kernel = device.kernel(python=len, spirv=code)
        with pytest.raises(ValueError, match=message):
            device.stream().launch(kernel, 1, writes=device.empty(shape, dtype))


def test_a_wrong_entry_point_is_refused():
    with pytest.raises(ValueError, match=r"entry points \['main'\]"):
        reflect(spirv(SCALE), "other")


def test_glsl_that_does_not_compile_gives_the_compilers_log():
    with pytest.raises(ValueError, match=r"(?s)does not compile.*:3: 'oops'"):
        spirv("layout(local_size_x = 1) in;\nvoid main() { oops; }")


def test_glsl_without_a_compiler_names_the_package(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(hal.BackendUnavailableError, match="glslang-tools"):
        spirv(SCALE)


def test_a_module_that_is_cut_short_anywhere_is_refused_without_any_tool():
    code = spirv(SCALE)
    for length in range(len(code)):
        with pytest.raises(ValueError, match="SPIR-V"):
            reflect(code[:length], None)


def test_a_damaged_module_is_read_or_refused_and_nothing_else():
    words, chance, refused = np.frombuffer(spirv(SCALE), "<u4"), random.Random(0), 0
    for _ in range(3000):
        damaged = words.copy()
        for at in chance.choices(range(len(words)), k=chance.randint(1, 3)):
            damaged[at] = chance.choice([0, 2**32 - 1, chance.randrange(90), chance.choice(words)])
        try:
            reflect(damaged.tobytes(), None)
        except RefusalError:
            refused += 1
    assert refused > 2000


LAUNCHES = {
    "reads=[], writes=[x, out]": (ValueError, r"reads \['source'\] and writes \['count'\].*0 in"),
    "reads=[x, out]": (ValueError, "readonly"),
    "reads=x, writes=[out, out]": (ValueError, "2 in writes="),
    "reads=d.zeros(4, 'f8'), writes=out": (TypeError, r"reads\[0\] is float64.*holds float32"),
    "reads=x, writes=out[:0]": (ValueError, r"writes\[0\] has 0 bytes.*binding 1 needs 4"),
    "reads=x, writes=out, scalars=[1]": (ValueError, r"\(uint32 n, .*int32 steps\[1\]\)"),
    "reads=x, writes=out, scalars=[-1, 0, 0, 0, 0]": (ValueError, "do not fit"),
    "reads=x, writes=out, scalars=[1.5, 0, 0, 0, 0]": (ValueError, "do not fit"),
    "reads=x, writes=out, scalars=[1, 1e99, 0, 0, 0]": (ValueError, "do not fit"),
}


@pytest.mark.parametrize("arguments", LAUNCHES)
def test_a_launch_that_does_not_match_the_spirv_is_refused_on_any_backend(arguments):
    error, message = LAUNCHES[arguments]
    scalars = "" if "scalars" in arguments else ", scalars=[0] * 5"
    with hal.open("shm") as device:
        kernel = device.kernel(python=print, spirv=spirv(SCALE))
        names = {"d": device, "k": kernel, "x": device.zeros(4, "f4"), "out": device.zeros(5, "f4")}
        with pytest.raises(error, match=message):
            eval(f"d.stream().launch(k, 4, {arguments}{scalars})", names)


@pytest.mark.parametrize(
    ("declared", "fitting", "wrong"),
    [
        ("float", ["f4", "c8", "f4,f4"], ["f8", "i4", "c16", "bfloat16"]),
        ("int", ["i4"], ["i8", "u4"]),
        ("uint", ["u4", "u1", "?", "bfloat16", "f4"], ["i8", "f8"]),
        ("uvec2", ["i8", "f8"], ["c16"]),
    ],
)
def test_a_tensors_dtype_must_suit_its_buffer(declared, fitting, wrong):
    code = with_buffer(f"layout(binding = 0) buffer B {{ {declared} a[]; }};")
    with hal.open("shm") as device:
        kernel, stream = device.kernel(python=len, spirv=np.frombuffer(code, "u4")), device.stream()
        for dtype in fitting:
            stream.launch(kernel, 1, writes=device.empty(4, dtype))
        for dtype in wrong:
            with pytest.raises(TypeError, match="holds"):
                stream.launch(kernel, 1, writes=device.empty(4, dtype))
