"""Draws the plot and prints the tables of performance.md, from the JSON files in results."""

import json
import pathlib

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parent
RUNS = {"h200": "H200", "cpu-oldest": "2 CPU cores", "cpu-newest": "2 CPU cores"}


def ratio(row, peer):
    return min(row[peer].values()) / row["seconds"] if row[peer] else None


def cell(value, form):
    return form.format(value) if value else ""


runs = {name: json.loads((DOCS / "results" / f"{name}.json").read_text()) for name in RUNS}
figure, axes = plt.subplots(1, len(runs), figsize=(11, 9.5), sharey=True, layout="constrained")
for axis, (name, run) in zip(axes, runs.items()):
    speeds = {row["case"]: ratio(row, "jax") for row in run["results"]}
    colours = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds.values()]
    bars = axis.barh(list(speeds), [speed - 1 for speed in speeds.values()], left=1, color=colours)
    axis.bar_label(bars, [f"{speed:.2f}" for speed in speeds.values()], padding=2, fontsize=7)
    axis.set(xscale="log", xlim=(0.2, 22), title=f"{RUNS[name]}, JAX {run['jax']}")
    axis.set(xlabel="speed, as a multiple of plain JAX's", ylim=(len(speeds), -1))
    axis.set_xticks([0.25, 0.5, 1, 2, 4, 8], ["0.25", "0.5", "1", "2", "4", "8"])
    axis.minorticks_off()
    axis.axvline(1, color="black", linewidth=0.8)
    axis.tick_params(labelsize=8)
figure.savefig(DOCS / "results" / "speed.png", dpi=100)

print("| case | µs | of copy | vs JAX | vs torch |\n|---|--:|--:|--:|--:|")
for row in runs["h200"]["results"]:
    share = cell((row["copy_seconds"] or 0) / row["seconds"], "{:.0%}")
    peers = " | ".join(cell(ratio(row, peer), "{:.2f}") for peer in ("jax", "torch"))
    print(f"| `{row['case']}` | {row['seconds'] * 1e6:.0f} | {share} | {peers} |")

oldest, newest = runs["cpu-oldest"], runs["cpu-newest"]
print(f"\n| case | µs, {oldest['jax']} | vs JAX | vs torch | µs, {newest['jax']} | vs JAX |")
print("|---|--:|--:|--:|--:|--:|")
for old, new in zip(oldest["results"], newest["results"]):
    peers = " | ".join(cell(ratio(old, peer), "{:.2f}") for peer in ("jax", "torch"))
    later = f"{new['seconds'] * 1e6:.0f} | {ratio(new, 'jax'):.2f}"
    print(f"| `{old['case']}` | {old['seconds'] * 1e6:.0f} | {peers} | {later} |")
