"""The chart in docs/: an echo's time against its size."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_FILE = Path(__file__).parent.parent / "docs" / "echo.svg"
_STYLES = {
    "plughal": {"color": "#0b5cad", "marker": "o", "linewidth": 2.5, "zorder": 3},
    "plughal, HAL_COMPILED=0": {"color": "#0b5cad", "marker": ".", "linestyle": ":"},
    "floor": {"color": "black", "linestyle": "--", "linewidth": 1},
}
#: In pairs, as the peers come.
_PEER_COLOURS = "#d1780a", "#e8b571", "#a23b72", "#d596b9", "#495057", "#adb5bd"
_TIMES = {1e-6: "1 µs", 1e-5: "10 µs", 1e-4: "100 µs", 1e-3: "1 ms", 1e-2: "10 ms", 0.1: "100 ms"}


def draw(medians: Mapping[int, Mapping[str, float]]) -> Path:
    """`medians` has each contender's seconds, by size."""
    figure, sizes, colours = Figure((8, 4.8), layout="tight"), list(medians), iter(_PEER_COLOURS)
    axes = figure.subplots()
    for name in medians[sizes[0]]:
        style = _STYLES.get(name.partition(":")[0]) or {"color": next(colours), "marker": "."}
        axes.loglog(sizes, [medians[size][name] for size in sizes], label=name, **style)
    axes.set_xticks(sizes[::2], map(_size_label, sizes[::2]))
    axes.set_yticks(list(_TIMES), _TIMES.values())
    axes.minorticks_off()
    axes.set(xlabel="array size", ylabel="time", title="One array to another process, and back")
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize="small")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "plughal"}):
        figure.savefig(_FILE, metadata={"Date": None})
    return _FILE


def _size_label(nbytes: int) -> str:
    power = (nbytes.bit_length() - 1) // 10
    return f"{nbytes >> 10 * power} {('B', 'KiB', 'MiB')[power]}"
