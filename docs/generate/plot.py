"""The plot at the top of performance.md."""

import matplotlib.pyplot as plt

from docs.generate.results import DEVICES, FOLDER, family, ratio, rows, title

_TICKS = [0.25, 0.5, 1, 2, 4, 8, 16, 32, 64]


def draw():
    families = list(dict.fromkeys(map(family, rows("h200"))))
    figure, axes = plt.subplots(1, len(DEVICES), figsize=(11, 6), sharey=True, layout="constrained")
    for axis, run in zip(axes, DEVICES):
        speeds = list(map(ratio, rows(run)))
        places = [families.index(family(row)) for row in rows(run)]
        colours = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds]
        axis.scatter(speeds, places, c=colours, alpha=0.6)
        axis.set(xscale="log", xlim=(0.2, 80), ylim=(len(families), -1), title=title(run))
        axis.set_xticks(_TICKS, map(str, _TICKS))
        axis.set_yticks(range(len(families)), families)
        axis.minorticks_off()
        axis.grid(axis="y", alpha=0.3)
        axis.axvline(1, color="black", linewidth=0.8)
    figure.supxlabel("times as fast as plain JAX, with a dot for each case")
    figure.savefig(FOLDER / "speed.png", dpi=100)
