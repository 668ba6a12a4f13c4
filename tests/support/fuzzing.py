"""Damage to bytes and to JSON, and messages that are forged with it."""

import copy
import json
import resource

import pytest
from hal.ipc.message import Message

from support.processes import forked, status_bytes

_NUMBERS = (0, 1, -1, 2, 7, 64, 255, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64, -(2**63), 10**30)
_ODDITIES = (
    *(None, True, 1.5, float("inf"), "", "a", "v", "av" * 9, "dict", "list", "\ud800", "zz"),
    *("|O8", "|V0", "<U0", "|S0", "|V2147483647", "<M8[0s]", "ml_dtypes.int4", "ml_dtypes.np"),
    *([], {}, [[]], [0] * 70, [2**40, 0], [2**31, 2**31], [2**62], ["|u1", [2**31]], "shm:9"),
    {"names": ["a"], "formats": ["<f4"], "offsets": [2**20], "itemsize": 4},
    {"names": [], "formats": [], "itemsize": 0},
)


def rounds(short):
    """Parametrize `rounds`: a few in every run, and fifty times as many in the soak."""
    long = pytest.param(50 * short, marks=pytest.mark.soak)
    return pytest.mark.parametrize("rounds", [short, long])


def in_little_memory(function):
    """Run it in a child, where a crash or a huge allocation fails the test and harms nothing."""

    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + (2 << 30),) * 2)
        function()

    with forked(limited):
        pass


def damage_bytes(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, kind = chance.randrange(len(data) + 1), chance.randrange(5)
        if kind == 0:
            data[at : at + 1] = chance.randbytes(1)
        elif kind == 1:
            at -= at % 4
            data[at : at + 8] = (chance.choice(_NUMBERS) % 2**64).to_bytes(8, "little")
        elif kind == 2:
            del data[at : at + chance.choice((1, 8, len(data)))]
        elif kind == 3:
            data[at:at] = data[at : at + chance.randint(1, 8)] * chance.choice((1, 2000))
        elif data:
            data[at - 1] ^= 1 << chance.randrange(8)
    return bytes(data)


def damage_json(text, chance):
    if chance.random() < 0.1:
        return damage_bytes(text, chance)
    return json.dumps(damage_document(json.loads(text), chance)).encode()


def damage_document(document, chance):
    root = [copy.deepcopy(document)]
    for _ in range(chance.choice((1, 1, 2, 3))):
        places = list(_places(root))
        (parent, key), (other, other_key) = chance.choice(places), chance.choice(places)
        kind = chance.randrange(6)
        if kind == 0 and parent is not root:
            del parent[key]
        elif kind == 1:
            parent[key] = copy.deepcopy(other[other_key])
        elif kind < 5 and type(parent[key]) is int:
            parent[key] = chance.choice((*_NUMBERS, parent[key] + 1, parent[key] - 1))
        else:
            parent[key] = copy.deepcopy(chance.choice(_ODDITIES))
    return root[0]


def _places(parent):
    for key in parent if isinstance(parent, dict) else range(len(parent)):
        yield parent, key
        if isinstance(parent[key], dict | list):
            yield from _places(parent[key])


def send_forged(link, kind, number, name, tree, chance):
    """Send a message with one of its parts damaged."""
    message = Message(tree, "tree")
    parts = ["outline", "layout", "shapes", "values", "header", "signal"]
    if message.references is not None:
        message.references.hand_over(is_loan=False)
        parts += ["references"] * 8
    part, shaped = chance.choice(parts), copy.copy(message.shaped)
    (arrays_size, middle, end), text = shaped.sizes, shaped.text
    sections = {"outline": text[:middle], "layout": text[middle:end], "shapes": text[end:]}
    if part in sections:
        sections[part] = (damage_bytes if part == "shapes" else damage_json)(sections[part], chance)
    shaped.text = b"".join(sections.values())
    shaped.sizes = arrays_size, len(sections["outline"]), len(shaped.text) - len(sections["shapes"])
    shaped.nbytes, message.shaped = arrays_size + len(shaped.text), shaped
    if part == "values":
        message.values = damage_bytes(message.values, chance)
    with pytest.MonkeyPatch.context() as patch:
        if part == "references":
            patch.setattr(link.ledger, "encode", _damaging(link.ledger.encode, chance))
        slot = link.write(message)
        if part == "header":
            slot.header[chance.randint(1, 3)] = chance.choice(_NUMBERS) % 2**64
        if part == "signal":
            patch.setattr(link, "_hooks", _Garbler(link._hooks, chance))
        link.send(kind, number or slot.sequence, name, message, slot)
    return message


def _damaging(encode, chance):
    def damaged(references):
        parcel = encode(references)
        text = damage_json(parcel.text[:-8], chance)
        return parcel._replace(text=text + len(text).to_bytes(8, "little"))

    return damaged


class _Garbler:
    def __init__(self, hooks, chance):
        self._hooks, self._chance = hooks, chance

    def hal_send(self, channel, data, descriptors):
        descriptors = self._chance.sample(descriptors, len(descriptors))
        kept = descriptors[self._chance.choice((0, 0, 1)) :]
        self._hooks.hal_send(channel, damage_bytes(data, self._chance)[:250], kept)
