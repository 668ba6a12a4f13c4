"""`hal_main`, which unpacks a launch's bytes into what Slang's C++ or CUDA takes."""

import math
import re

from hal.kernels.slang.parameters import Block, Parameters
from hal.plugin import Interface

_GLOBALS = re.compile(r'extern "C" __constant__ (\w+) SLANG_globalParams;')
#: The prelude's subscripts of vectors and of matrices, which it leaves unchecked.
_SUBSCRIPT = re.compile(
    r"operator\[\]\(size_t index\)(?: const)? \{(?= return (?:(rows)|index == 0|\*\(\(T\*\)))"
)
#: The types for which the CUDA needs a header.
_TYPES = {"HALF": "__half", "BF16": "__nv_bfloat16", "FP8": "__nv_fp8"}


def _cpp(code: str, parameters: Parameters, interface: Interface) -> str:
    # They are not exported, so that they are compiled once, inside `hal_main`.
    code = re.sub(r"^SLANG_PRELUDE_EXPORT\n(?=void)", "static inline\n", code, flags=re.M)
    code = _SUBSCRIPT.sub(_with_check, code)
    blocks = [f"alignas(16) char {each};" for each in _declarators(parameters, parameters.blocks)]
    unpacking = [
        line for block in parameters.blocks for line in _unpack(parameters, interface, block)
    ]
    return f"""{code}
#line 1 "hal_main"
extern "C" __attribute__((flatten))
void hal_main(const char* given, uint32_t first, uint32_t stop, uint32_t y, uint32_t z) {{
    {" ".join(blocks + unpacking)}
    ComputeVaryingInput groups = {{{{first, y, z}}, {{stop, y + 1, z + 1}}}};
    {_function(code)}(&groups, hal_block_1, hal_block_0);
}}
"""


def _with_check(subscript: re.Match[str]) -> str:
    count = "ROWS" if subscript[1] else "sizeof(*this) / sizeof(T)"
    return f"{subscript[0]} SLANG_BOUND_CHECK_FIXED_ARRAY(index, {count});"


def _cuda(code: str, parameters: Parameters, interface: Interface) -> str:
    name, own = _function(code), code.partition("\n#line ")[2]
    switches = "".join(f"#define SLANG_CUDA_ENABLE_{n} 1\n" for n in _TYPES if _TYPES[n] in own)
    code = re.sub(r'extern "C" __global__ void (?=\w+\()', "static __device__ void ", code)
    # Constant memory would be shared by launches on different streams, so each block of threads
    # has its own copy of the globals, and of what they point to.
    shared = [block for block in parameters.blocks if block is not parameters.own and block.nbytes]
    lines = [f"__shared__ __align__(16) char {each};" for each in _declarators(parameters, shared)]
    if shared:
        code = code.replace("\n#line ", "\n#define __ldg(address) (*(address))\n#line ", 1)
        code = _GLOBALS.sub(r"__shared__ \1 SLANG_globalParams;", code)
        if "SLANG_globalParams" in code and shared[0] is parameters.globals:
            lines[0] = "char* hal_block_0 = (char*)&SLANG_globalParams;"
        unpacking = " ".join(
            line for each in shared for line in _unpack(parameters, interface, each)
        )
        lines.append(f"if (!(threadIdx.x | threadIdx.y | threadIdx.z)) {{ {unpacking} }}")
        lines.append("__syncthreads();")
    lines.append(f"__align__(16) char {_declarators(parameters, [parameters.own])[0]};")
    lines += _unpack(parameters, interface, parameters.own)
    words = 2 * len(interface.buffers) + -(-interface.scalars.size // 8)
    return f"""#pragma nv_diag_suppress 222, 1444  // what Slang's own prelude is warned of
{switches}{code}
#line 1 "hal_main"
struct hal_given {{ unsigned long long words[{max(words, 1)}]; }};
struct hal_argument {{
    char* at;
    template <class T> __device__ operator T() const {{ T v; memcpy(&v, at, sizeof v); return v; }}
}};
extern "C" __global__ void __launch_bounds__({math.prod(interface.workgroup)})
hal_main(const hal_given launch) {{
    const char* given = (const char*)launch.words;
    {" ".join(lines)}
    {name}({", ".join(f"hal_argument{{hal_block_1 + {at}}}" for at in parameters.arguments)});
}}
"""


def _function(code: str) -> str:
    """What the target calls the entry point. Slang renames `main`."""
    names: list[str] = re.findall(r"void (\w+)\(ComputeVaryingInput|__global__ void (\w+)\(", code)
    return "".join(names[-1])


def _declarators(parameters: Parameters, blocks: list[Block]) -> list[str]:
    """Each has room for the padding at the end of a struct."""
    return [f"hal_block_{parameters.blocks.index(each)}[{each.nbytes + 16}]" for each in blocks]


def _unpack(parameters: Parameters, interface: Interface, block: Block) -> list[str]:
    """Statements that fill one block from `given`."""
    own, lines = f"hal_block_{parameters.blocks.index(block)}", []
    places = {buffer.name: 16 * index for index, buffer in enumerate(interface.buffers)}
    for at, (buffer, _, unit) in block.buffers:
        lines.append(
            f"{{ unsigned long long pair[2]; memcpy(pair, given + {places[buffer.name]}, 16); "
            f"pair[1] /= {unit}; memcpy({own} + {at}, pair, 16); }}"
        )
    for at, inner in block.blocks:
        pointer = f"hal_block_{parameters.blocks.index(inner)}" if inner.nbytes else "0"
        lines.append(f"{{ char* inner = {pointer}; memcpy({own} + {at}, &inner, 8); }}")
    packed = {member.name: member.offsets for member in interface.members}
    for scalar in block.scalars:
        size, pairs = scalar.dtype.itemsize, list(zip(scalar.offsets, packed[scalar.name]))
        if len({to - start for to, start in pairs}) == 1:
            size, pairs = size * len(pairs), pairs[:1]
        for to, start in pairs:
            lines.append(f"memcpy({own} + {to}, given + {16 * len(places) + start}, {size});")
    return lines


GLUE = {"cpp": _cpp, "cuda": _cuda}
