"""Damage to bytes and to JSON, and messages that are forged with it."""

import copy
import faulthandler
import json
import re
import resource
import signal
import struct

import numpy as np
import pytest

from hal._native import Packed
from hal.ipc.references.carrier import ReferenceLink
from hal.ipc.references.leaves import packers
from hal.ipc.wire.signals import TRACE, heading_of
from support.processes import forked, status_bytes

_NUMBERS = (0, 1, -1, 2, 7, 64, 255, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64, -(2**63), 10**30)
_TAGS = b"atBLTDORnifcsbg?\x00\x40\x41\xff"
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


def each_round(count):
    """Count the rounds of a child of `in_little_memory`, and end it if one of them hangs."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    faulthandler.register(signal.SIGALRM, file=2, chain=True)
    for number in range(count):
        signal.alarm(60)
        yield number


def until_both_happen(rounds, outcomes):
    """Go on until something has been both read and refused, which a busy machine may put off."""
    for number in each_round(1 << 62):
        if number >= rounds and min(outcomes[True], outcomes[False]) > 0:
            return
        assert number < 1000 * rounds, outcomes
        yield number


def in_little_memory(function, room=2 << 30):
    """Run it in a child, where a crash or a huge allocation fails the test and harms nothing."""

    def limited():
        resource.setrlimit(resource.RLIMIT_AS, (status_bytes("VmSize") + room,) * 2)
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


def bytes_of(packed):
    packed.write(data := np.zeros(packed.nbytes, np.uint8), 0)
    return data.tobytes()


def damage_message(data, chance):
    """Damage a packed tree. Mostly its sizes are made to fit, so that the damage is reached."""
    end = 8 + int.from_bytes(data[:8], "little")
    description, arrays = data[8:end], data[end + -end % 64 :]
    texts, kind = _json_in(description), chance.randrange(10)
    if kind == 0:
        return damage_bytes(data[:8], chance) + data[8:]
    if kind == 1:
        return data[: chance.choice((chance.randrange(len(data)), max(end - 1, len(data) - 70)))]
    if kind == 2:
        description = description[: chance.randrange(len(description))]
    elif kind < 6 and texts:
        start, stop = chance.choice(texts)
        text, newline, scalar = description[start:stop].partition(b"\n")
        text = _sized(damage_json(text, chance) + newline + scalar)
        description = description[: start - 8] + text + description[stop:]
    elif kind < 8:
        description = damage_field(description, chance)
    else:
        description = damage_bytes(description, chance)
    head = _sized(description)
    return head + bytes(-len(head) % 64) + arrays


def damage_field(data, chance):
    """Change a tag, a count or a size, and move nothing. Few fields start with a zero."""
    data = bytearray(data)
    for _ in range(chance.choice((1, 1, 2))):
        at = chance.choice([at for at, byte in enumerate(data) if byte] or [0])
        at = min(at + chance.choice((0, 0, 1)), len(data) - 1)
        width = min(chance.choice((1, 1, 4, 8)), len(data) - at)
        old = int.from_bytes(data[at : at + width], "little")
        new = chance.choice((old + 1, old - 1, chance.choice(_TAGS), chance.choice(_NUMBERS)))
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(data)


def _sized(text):
    return struct.pack("<Q", len(text)) + text


def _json_in(description):
    """Where its dtypes, classes and NumPy scalars lie. Each follows its size."""
    found = re.finditer(rb'(?s)(..)\0{6}(?=\{"|"[<>|m])', description)
    return [(each.end(), each.end() + int.from_bytes(each[1], "little")) for each in found]


def send_forged(link, kind, number, name, tree, chance):
    """Send a message with one of its parts damaged. Return what its references need kept."""
    packed = packers[False].pack(tree, "tree", ())
    parts, references = ["tree"] * 4 + ["header", "signal"], packed.references
    if references is not None:
        references.hand_over(is_loan=False)
        parts += ["references"] * 8
    if (part := chance.choice(parts)) == "tree":
        data = damage_message(bytes_of(packed), chance)
        packed = Packed(np.frombuffer(data + bytes(-len(data) % 64), np.uint8))
    with pytest.MonkeyPatch.context() as patch:
        if part == "references":
            patch.setattr(link.ledger, "encode", _damaging(link.ledger.encode, chance))
        slot = link.write(packed, references, ())
    if part == "header":  # the ticket, or where the parcel lies
        header = slot.envelope.view[:64].view("<u8")
        header[chance.choice((0, 1, 6, 7))] = chance.choice(_NUMBERS) % 2**64
    link.garbler.chance = chance if part == "signal" else None
    link.send(kind, number or slot.sequence, name, slot)
    return references


def _damaging(encode, chance):
    def damaged(references):
        parcel = encode(references)
        return parcel._replace(text=damage_json(parcel.text, chance))

    return damaged


class ForgingLink(ReferenceLink):
    """A link for `send_forged`, whose signals can be damaged on their way."""

    def __init__(self, hooks, channel, is_server):
        self.garbler = _Garbler(hooks)
        super().__init__(self.garbler, channel, "the peer", is_server)


class _Garbler:
    def __init__(self, hooks):
        self._hooks, self.chance = hooks, None

    def __getattr__(self, name):
        return getattr(self._hooks, name)

    def hal_send(self, channel, data, descriptors):
        if (chance := self.chance) is not None:
            descriptors = chance.sample(descriptors, len(descriptors))[chance.choice((0, 0, 1)) :]
            data = damage_bytes(data, chance)[:250]
        self._hooks.hal_send(channel, data, descriptors)
        if heading_of(data)[0] == TRACE:  # which is never answered
            self._hooks.hal_send(channel, b"", ())
