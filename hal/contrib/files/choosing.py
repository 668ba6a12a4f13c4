"""Which of a folder's or a repository's files holds its model."""

import re
from collections.abc import Iterable

from hal.contrib.files.gguf import parts_of
from hal.errors import NotFoundError

#: The best first. A model often comes in several formats, beside a trainer's own pickles.
_KINDS = (
    r".*\.safetensors\.index\.json",
    r"(?!.*\.(bin|h5|msgpack)\.).*\.index\.json",
    r".*\.safetensors",
    r".*\.bin\.index\.json",
    r"pytorch_model\.bin",
    r".*\.gguf",
    r".*\.(bin|ckpt|pt|pth)",
)
#: What transformers and diffusers load, unless they are asked for a variant.
_USUAL = re.compile(r"(model|pytorch_model|diffusion_pytorch_model)\.\w+(\.index\.json)?", re.I)
_ONE_OF_SEVERAL = re.compile(r"-[0-9]+-of-(?!0*1\.)[0-9]+\.(safetensors|bin)$", re.I)


def choose(names: Iterable[str], place: str) -> str:
    """`place` is what a message calls the folder."""
    # A copy from macOS has a hidden "._" file beside each, and a split GGUF file counts once.
    visible = sorted({parts_of(name)[0] for name in names if not name.startswith("._")})
    for kind in _KINDS:
        if found := [name for name in visible if re.fullmatch(kind, name, re.I)]:
            break
    else:
        raise NotFoundError(
            f"{place} has no *.index.json, and no safetensors, PyTorch or GGUF file. Name a file "
            "or a folder in it."
        )
    found = list(filter(_USUAL.fullmatch, found)) or found
    if _ONE_OF_SEVERAL.search(found[0]):
        raise NotFoundError(f"{place} has shards, but not their *.index.json. Download that too.")
    if len(found) > 1:
        raise ValueError(
            f"{place} has more than one model: {', '.join(found)}. Name one of them, as in "
            f"{place}/{found[0]}."
        )
    return found[0]
