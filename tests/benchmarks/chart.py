"""Draws the hand-offs' speeds. The page shows through, so the ink is a grey that suits light and dark."""

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from kvd.protocol.sizes import format_size

INK = "#7d8590"
COLOURS = {"kvd": "#2f81f7", "kvd, encrypted": "#2da44e", "NIXL": "#d18616", "Mooncake": "#a371f7"}
STYLE = {
    **dict.fromkeys(("text.color", "axes.edgecolor", "axes.labelcolor", "xtick.color", "ytick.color"), INK),
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "ytick.left": False,
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "kvd",  # or ids are random
}


def draw(panels, path):
    """`panels` has for each title, case and system the seconds. The last case is drawn on top."""
    with mpl.rc_context(STYLE):
        figure, legend = Figure((9, 4.6), layout="constrained"), {}
        (row,) = figure.subplots(1, len(panels), squeeze=False)
        for axes, (title, cases) in zip(row, panels.items(), strict=True):
            legend |= draw_panel(axes, title, cases)
        systems = [system for system in COLOURS if system in legend]
        figure.legend(map(legend.get, systems), systems, loc="outside upper center", ncols=4, frameon=False)
        figure.savefig(path, transparent=True, metadata={"Date": None})


def draw_panel(axes, title, cases):
    """Returns a bar of each system."""
    bars, height = {}, 0.85 / len(COLOURS)
    for row, (case, times) in enumerate(cases.items()):
        for place, (system, seconds) in enumerate(times.items()):
            middle = row - (place - (len(times) - 1) / 2) * height
            bars[system] = axes.barh(middle, case.nbytes / seconds / 1e9, 0.9 * height, color=COLOURS[system])
            milliseconds = np.format_float_positional(seconds * 1e3, 3, fractional=False, trim="-")
            axes.bar_label(bars[system], [f"{milliseconds} ms"], padding=3, fontsize=9)
    axes.set_yticks(range(len(cases)), [f"{case.name}\n{format_size(case.nbytes)}" for case in cases])
    axes.set(title=title, xlabel="GB/s; longer is faster", xmargin=0.2, ylim=(-0.5, len(cases) - 0.5))
    return bars
