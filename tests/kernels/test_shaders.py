"""Other people's GLSL on Vulkan: constants, uniform blocks, sets, includes, and named arguments."""

import logging
import shutil
import struct
import subprocess
from importlib import resources

import numpy as np
import pytest

from hal.kernels import tools
from hal.plugin import Source
from support.variants import parameters

pytestmark = pytest.mark.parametrize("backend", parameters(["vulkan"]), indirect=True)

OUT = "layout(binding = 0) buffer Out { float y[]; };"
SUM = """#version 450
layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint W = 32;
layout(binding = 0) readonly buffer X { float x[]; };
layout(binding = 1) writeonly buffer Y { float y[]; };
shared float part[W];
void main() {
    part[gl_LocalInvocationID.x] = x[gl_GlobalInvocationID.x];
    barrier();
    if (gl_LocalInvocationID.x != 0) return;
    float sum = 0;
    for (uint i = 0; i < W; i++) sum += part[i];
    y[gl_WorkGroupID.x] = sum;
}"""


def shader(declarations, body):
    return f"#version 450\n{declarations}\nlayout(local_size_x = 1) in;\nvoid main() {{ {body} }}"


def run(device, kernel, count, **arguments):
    out = device.zeros(count, "f4")
    device.stream().launch(kernel, 1, writes=out, **arguments)
    return out.numpy().tolist()


@pytest.mark.parametrize("constants", [{"W": 8}, {0: 8}, [8], np.array([8])])
def test_a_constant_sets_the_workgroup_and_an_arrays_size(device, constants):
    kernel, x = device.kernel(glsl=SUM, constants=constants), np.arange(32, dtype="f4")
    assert kernel.workgroup == (8, 1, 1)
    assert {(each.id, each.value) for each in kernel.constants} == {(0, 8)}
    y = device.empty(4, "f4")
    device.stream().launch(kernel, groups=4, reads=device.put(x), writes=y)
    assert y.numpy().tolist() == x.reshape(4, 8).sum(1).tolist()


def test_one_id_with_two_defaults_is_warned_of(device):
    with pytest.warns(UserWarning, match=r"W \(id 0\).*\[1, 32\]") as caught:
        device.kernel(glsl=SUM)
    assert caught[0].filename == __file__


TYPED = shader(
    f"""#extension GL_EXT_shader_explicit_arithmetic_types : require
    {OUT}
    layout(constant_id = 1) const float F = 1; layout(constant_id = 2) const bool B = false;
    layout(constant_id = 3) const int I = 1; layout(constant_id = 4) const double D = 1;
    layout(constant_id = 5) const int16_t S = 1s; layout(constant_id = 6) const uint N = 2;
    shared float spare[N - 1];""",
    "y[0] = F; y[1] = B ? 1 : 0; y[2] = I; y[3] = float(D * 1e-100lf); y[4] = S; spare[0] = 0;",
)


def test_constants_of_every_type(device):
    given = {"F": 3, "B": np.True_, "I": -7, "D": 2e100, "S": -3}
    assert run(device, device.kernel(glsl=TYPED, constants=given), 5) == [3, 1, -7, 2, -3]
    assert run(device, device.kernel(glsl=TYPED), 5) == [1, 0, 1, 0, 1]


@pytest.mark.parametrize(
    ("constants", "error", "message"),
    [
        ({"I": 1.5}, TypeError, r"I \(id 3\) is int32"),
        ({"B": 2}, TypeError, "is bool"),
        ({"N": -1}, ValueError, "uint32"),
        ({"F": 1e60}, ValueError, "float32"),
        ({"f": 1}, ValueError, "no constant 'f'.*Did you mean 'F'"),
        ({9: 1}, ValueError, "no constant 9"),
        ({"I": 1, 3: 2}, ValueError, "two values"),
        ({"N": 1}, ValueError, "length of 0"),
        ({"N": 1 << 24}, ValueError, "shared memory"),
        ({"F": "1"}, TypeError, "defines="),
    ],
)
def test_a_wrong_constant_is_refused(device, constants, error, message):
    with pytest.raises(error, match=message):
        device.kernel(glsl=TYPED, constants=constants)


BLOCKS = shader(
    f"""{OUT}
    struct Light {{ vec3 colour; float power; }};
    layout(set = 1, binding = 0) uniform Scene {{
        mat3x2 m; float steps[2]; Light lights[2];
    }} scene;
    layout(set = 2, binding = 7) readonly buffer X {{ float x[]; }};
    layout(push_constant) uniform Push {{ layout(row_major) mat2 r; ivec2 at; }};""",
    """vec2 a = scene.m * vec3(1, 10, 100), b = r * vec2(1, 10);
    y[0] = a.x; y[1] = a.y; y[2] = b.x; y[3] = b.y;
    y[4] = scene.steps[1] + scene.lights[1].colour.z * scene.lights[0].power + x[at.y];""",
)
M, R = np.arange(6.0).reshape(2, 3), [[1, 2], [3, 4]]
LIGHTS = [{"colour": (0, 0, 0), "power": 2}, {"colour": (1, 2, 3), "power": 0}]
EXPECTED = [*M @ (1, 10, 100), 21, 43, 0.5 + 6 + 20]


def test_uniform_blocks_sets_vectors_and_matrices_by_name(device):
    kernel, x = device.kernel(glsl=BLOCKS), device.put(np.array([10, 20], "f4"))
    scalars = {"scene": {"m": M, "lights": LIGHTS}, "steps": (0, 0.5), "r": R, "at": (0, 1)}
    for name in ("x", "X", (2, 7)):
        assert run(device, kernel, 5, reads={name: x}, scalars=scalars) == EXPECTED
    in_order = [R, 0, 1, M, (0, 0.5), (0, 0, 0), 2, 1, 2, 3, 0]
    assert run(device, kernel, 5, reads=x, scalars=in_order) == EXPECTED
    assert [tuple(each) for each in kernel.parameters[:5]] == [
        ("x", "reads", np.float32, None),
        ("y", "writes", np.float32, None),
        ("r", "scalars", np.float32, (2, 2)),
        ("at", "scalars", np.int32, (2,)),
        ("scene.m", "scalars", np.float32, (2, 3)),
    ]


def test_a_uniform_block_may_be_a_tensor_and_its_scalars_are_captured(device):
    source = shader(f"{OUT} layout(binding = 1) uniform U {{ vec4 v; }};", "y[0] += v.w;")
    kernel, stream, y = device.kernel(glsl=source), device.stream(), device.zeros(1, "f4")
    block = device.put(np.arange(8, dtype="f4"))
    with stream.capture() as capture:
        stream.launch(kernel, 1, reads=block[1:5], writes=y)
        stream.launch(kernel, 1, reads={"U": block}, writes=y)
        stream.launch(kernel, 1, writes=y, scalars={"v": (0, 0, 0, 100)})
    stream.launch(kernel, 1, writes=y, scalars={"v": (0, 0, 0, 1000)})
    capture.replay()
    capture.replay()
    assert y.item() == 1000 + 2 * 107


NAMED = {
    "scalars={**s, 'att': 1}": "no 'att' among its scalars.*Did you mean 'at'",
    "scalars={'r': R}": "lacks 'at', 'scene.m'",
    "scalars={**s, 'at': 1}": r"int32 at\[2\].*shape is \(\)",
    "scalars={**s, 'at': (0, 1.5)}": "does not fit",
    "scalars={**s, 'm': M.T}": r"shape is \(3, 2\)",
    "scalars={**s, 'scene.m': M}": "twice",
    "scalars={**s, 'power': 1}": "could be any of",
    "scalars=[R]": "do not fit",
    "scalars=s, reads={'y': x}": "'y' belongs in writes=",
    "scalars=s, reads={}": "reads= lacks 'x'",
    "scalars=s, reads=[]": r"reads \['x'\]",
}


@pytest.mark.parametrize("arguments", NAMED)
def test_wrong_names_and_shapes_are_refused(device, arguments):
    scalars = {"m": M, "lights": LIGHTS, "steps": (0, 0), "r": R, "at": (0, 1)}
    names = {"s": scalars, "x": device.zeros(2, "f4"), "M": M, "R": R}
    given = {"reads": names["x"], **eval(f"dict({arguments})", names)}
    with pytest.raises(ValueError, match=NAMED[arguments]):
        run(device, device.kernel(glsl=BLOCKS), 5, **given)


def test_one_binding_is_given_by_any_of_its_declarations(device):
    both = "".join(
        f"layout(binding = 1) readonly buffer {name.upper()} {{ {kind} {name}[]; }};"
        for kind, name in (("float", "a"), ("vec4", "a4"))
    )
    kernel = device.kernel(glsl=shader(OUT + both, "y[0] = a[1] + a4[1].x;"))
    for name in ("a", "a4", 1):
        assert run(device, kernel, 1, reads={name: device.put(np.arange(8, dtype="f4"))}) == [5]


def test_an_image_is_refused_by_its_binding_unless_it_is_unused(device):
    image = f"{OUT} layout(set = 1, binding = 3, r32f) uniform image2D picture;"
    assert run(device, device.kernel(glsl=shader(image, "y[0] = 1;")), 1) == [1]
    with pytest.raises(ValueError, match="'picture', at set 1, binding 3, is an image"):
        device.kernel(glsl=shader(image, "y[0] = imageLoad(picture, ivec2(0)).x;"))


@pytest.fixture
def project(tmp_path):
    (tmp_path / "my shaders").mkdir()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/inner.glsl").write_text("const T value = 2;\n")
    (tmp_path / "outer.glsl").write_text('#include "inner.glsl"\n')
    path = tmp_path / "my shaders/main.comp"
    path.write_text(shader(f'#include "../outer.glsl"\n{OUT}', "y[0] = value * SCALE;"))
    return path, {"include": [tmp_path / "lib"], "defines": {"T": "float", "SCALE": 1.5}}


def test_a_file_is_compiled_once_until_it_or_what_it_includes_changes(device, project, monkeypatch):
    (path, options), runs, real = project, [], subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda *a, **k: runs.append(a) or real(*a, **k))
    assert run(device, device.kernel(glsl=path, **options), 1) == [3]
    runs.clear()
    assert run(device, device.kernel(glsl=path, **options), 1) == [3]
    assert not runs
    (options["include"][0] / "inner.glsl").write_text("const T value = 4;\n")
    assert run(device, device.kernel(glsl=path, **options), 1) == [6]
    path.with_name("inner.glsl").write_text("const T value = 6;\n")  # which is found first
    assert run(device, device.kernel(glsl=path, **options), 1) == [9]


def test_errors_have_the_users_file_and_line(device, project):
    path, options = project
    with pytest.raises(ValueError, match=r"my shaders/main.comp:5: 'SCALE'"):
        device.kernel(glsl=path, include=options["include"], defines={"T": "float"})
    with pytest.raises(ValueError, match=r"lib/inner.glsl:1:"):
        device.kernel(glsl=path, include=options["include"])
    with pytest.raises(ValueError, match=r"Path\('main.comp'\)"):
        device.kernel(glsl="main.comp")
    with pytest.raises(NotADirectoryError, match="nowhere"):
        device.kernel(glsl=path, include="nowhere")


@pytest.mark.parametrize(
    "start", ["/* It was\n#version 430\n*/\n#version 450", "#version 450 /* since\nMay */"]
)
def test_comments_around_the_version_leave_includes_and_lines_alone(device, project, start):
    path, options = project
    path.write_text(text := path.read_text().replace("#version 450", start))
    assert run(device, device.kernel(glsl=path, **options), 1) == [3]
    with pytest.raises(ValueError, match=rf"main.comp:{len(text.splitlines())}: 'SCALE'"):
        device.kernel(glsl=path, include=options["include"], defines={"T": "float"})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_a_file_as_windows_saves_it(device, project, encoding):
    path, options = project
    path.write_text(f"{path.read_text()} // café", encoding, newline="\r\n")
    if encoding == "utf-16":
        with pytest.raises(ValueError, match="UTF-16"):
            device.kernel(glsl=path, **options)
    else:
        assert run(device, device.kernel(glsl=path, **options), 1) == [3]


def test_a_tensor_holds_the_count_of_workgroups_when_the_launch_runs(device):
    kernel, stream = device.kernel(glsl=SUM, constants=[2]), device.stream()
    x, y, counts = device.full(8, 1, "f4"), device.zeros(4, "f4"), device.zeros(3, "u4")
    with stream.capture() as capture:
        stream.launch(kernel, groups=counts[1], reads=x, writes=y)
    for count in (0, 3):
        counts.fill(count)
        capture.replay()
        assert y.numpy().tolist() == [2] * count + [0] * (4 - count)


def test_slips_in_keywords_and_entry_points_are_warned_of(device):
    source = shader(OUT, "")
    with pytest.warns(UserWarning, match="entyr= .*Did you mean 'entry'"):
        device.kernel(glsl=source, entyr="main")
    with pytest.warns(UserWarning, match="entry='nosuch' is ignored"):
        device.kernel(glsl=source, entry="nosuch")
    code = tools.compile_glsl(Source(text=source, name="k"))
    for entry in ("five<float>", {"cuda": "five<float>", "spirv": "main"}):
        assert device.kernel(spirv=code, cuda="", wgsl="", entry=entry).form == "spirv"
    with pytest.raises(ValueError, match="entry points"):
        device.kernel(spirv=code, cuda="", entry={"spirv": "five"})


def test_a_copy_for_alignment_and_an_unseen_order_are_logged_once(device, caplog):
    kernel, tensor = device.kernel(glsl=shader(OUT, "")), device.zeros(64, "f4")
    with caplog.at_level(logging.WARNING, "hal.kernels"):
        for _ in range(2):
            device.stream().launch(kernel, 1, writes=tensor[1:])
            device.stream().launch(kernel, 1, writes=tensor.reshape((8, 8)).copy("F"))
    first, second = caplog.messages
    assert f"writes[0] does not start at a multiple of {device.limits.alignment} bytes" in first
    assert "order=" in second


def test_one_view_is_copied_into_each_order_that_is_declared(device):
    buffers = "".join(
        f"layout(binding = {at}) ACCESS buffer {name.upper()} {{ float {name}[]; }};"
        for at, name in ((1, "rows"), (2, "columns"))
    )
    options = {"glsl": shader(OUT + buffers, "y[0] = rows[1]; y[1] = columns[1];")}
    options["order"] = {"rows": "C", "columns": "F"}
    view = device.put(np.arange(12, dtype="f4").reshape(3, 4))[:, ::2]
    kernel = device.kernel(**options, defines={"ACCESS": "readonly"})
    assert run(device, kernel, 2, reads=[view, view]) == [2, 4]
    kernel = device.kernel(**options, defines={"ACCESS": "coherent"})
    with pytest.raises(ValueError, match="overlap"):
        device.stream().launch(kernel, 1, writes=[device.zeros(2, "f4"), view, view])


def test_a_transposed_slice_that_is_misaligned_is_written_in_its_declared_order(device):
    kernel, y = device.kernel(glsl=shader(OUT, "y[1] = 5;"), order="F"), device.zeros((3, 3), "f4")
    device.stream().launch(kernel, 1, writes=y[1:].T)
    assert y.numpy().tolist() == [[0, 0, 0], [0, 5, 0], [0, 0, 0]]


def test_a_validator_that_knows_fewer_languages_does_not_refuse_a_module(device):
    words = np.frombuffer(tools.compile_glsl(Source(text=shader(OUT, "y[0] = 1;"), name="k")), "u4")
    code = words.tobytes().replace(*(struct.pack("3I", 3 << 16 | 3, n, 450) for n in (2, 99)))
    assert code != words.tobytes()
    assert run(device, device.kernel(spirv=code), 1) == [1]


def test_a_refusal_names_the_tool(device):
    code = tools.compile_glsl(Source(text=shader(OUT, "y[0] = y[1] * y[2];"), name="k"))
    float_product, integer_product = (struct.pack("I", 5 << 16 | op) for op in (133, 132))
    with pytest.raises(ValueError, match=f"says {shutil.which('spirv-val')}"):
        device.kernel(spirv=code.replace(float_product, integer_product))


def test_the_integer_dot_product_is_on_where_the_device_has_it(device):
    assert {"barriers", "timing", "integer_dot_product"} <= device.features
    source = shader(
        f"#extension GL_EXT_integer_dot_product : require\n{OUT}",
        "y[0] = dotPacked4x8EXT(0x01020304 + int(y[0]), 0x01010101);",
    )
    try:
        kernel = device.kernel(glsl=source)
    except ValueError as error:
        if "extension not supported: GL_EXT_integer_dot_product" not in str(error):
            raise
        pytest.skip("this glslang is too old for GL_EXT_integer_dot_product, as Debian 12's is")
    assert run(device, kernel, 1) == [10]


def test_the_packaged_module_was_built_from_the_packaged_source(backend):
    folder = resources.files("plughal_vulkan")
    assert (folder / "items.comp").read_bytes() in (folder / "items.spv").read_bytes()
