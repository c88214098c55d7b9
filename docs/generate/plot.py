"""The plot at the top of performance.md."""

import matplotlib.pyplot as plt

from docs.generate.results import DEVICES, FOLDER, family, ratio, rows, title

_TICKS = [0.25, 1, 4, 16, 64]


def draw():
    families = list(dict.fromkeys(map(family, rows("cpu-oldest"))))
    figure, axes = plt.subplots(1, len(DEVICES), figsize=(12, 6), sharey=True, layout="constrained")
    for axis, run in zip(axes, DEVICES):
        own = rows(run)
        speeds = [min(ratio(row), 100) for row in own]
        places = [families.index(family(row)) for row in own]
        colours = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds]
        axis.scatter(speeds, places, c=colours, alpha=0.6)
        axis.set(xscale="log", xlim=(0.2, 120), ylim=(len(families), -1), title=title(run))
        axis.set_xticks(_TICKS, map(str, _TICKS))
        axis.set_yticks(range(len(families)), families)
        axis.minorticks_off()
        axis.grid(axis="y", alpha=0.3)
        axis.axvline(1, color="black", linewidth=0.8)
    figure.supxlabel(
        "times as fast as plain JAX, or for nufft as the fastest library. "
        "Each case is a dot, and ratios above 100 are drawn at 100."
    )
    figure.savefig(FOLDER / "speed.png", dpi=100)
