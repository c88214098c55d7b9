"""Draws the plot and prints the tables of performance.md, from the JSON files in results."""

import json
import pathlib

import matplotlib.pyplot as plt

DOCS = pathlib.Path(__file__).parent
RUNS = {"h200": "H200", "cpu-oldest": "2 CPU cores", "cpu-newest": "2 CPU cores"}
TICKS = [0.25, 0.5, 1, 2, 4, 8, 16]


def ratio(row, peer):
    return min(row[peer].values()) / row["seconds"] if row[peer] else None


def cell(value, form="{:.2f}"):
    return form.format(value) if value else ""


def family(row):
    return row["case"].partition("/")[0]


runs = {name: json.loads((DOCS / "results" / f"{name}.json").read_text()) for name in RUNS}
families = list(dict.fromkeys(map(family, runs["cpu-newest"]["results"])))
figure, axes = plt.subplots(1, len(runs), figsize=(11, 5.5), sharey=True, layout="constrained")
for axis, (name, run) in zip(axes, runs.items()):
    speeds = [ratio(row, "jax") for row in run["results"]]
    places = [families.index(family(row)) for row in run["results"]]
    colours = ["tab:blue" if speed >= 1 else "tab:red" for speed in speeds]
    axis.scatter(speeds, places, c=colours, alpha=0.6)
    axis.set(xscale="log", xlim=(0.2, 25), title=f"{RUNS[name]}, JAX {run['jax']}")
    axis.set_ylim(len(families), -1)
    axis.set_xticks(TICKS, map(str, TICKS))
    axis.set_yticks(range(len(families)), families)
    axis.minorticks_off()
    axis.grid(axis="y", alpha=0.3)
    axis.axvline(1, color="black", linewidth=0.8)
figure.supxlabel("times as fast as plain JAX, with a dot for each case")
figure.savefig(DOCS / "results" / "speed.png", dpi=100)

print("| case | µs | of copy | vs JAX | vs torch |\n|---|--:|--:|--:|--:|")
for row in runs["h200"]["results"]:
    share = cell((row["copy_seconds"] or 0) / row["seconds"], "{:.0%}")
    peers = " | ".join(cell(ratio(row, peer)) for peer in ("jax", "torch"))
    print(f"| `{row['case']}` | {row['seconds'] * 1e6:.0f} | {share} | {peers} |")

oldest, newest = runs["cpu-oldest"], runs["cpu-newest"]
versions = f"µs, {oldest['jax']} | vs JAX | vs torch | µs, {newest['jax']} | vs JAX | vs float64"
print(f"\n| case | {versions} |\n|---|--:|--:|--:|--:|--:|--:|")
for old, new in zip(oldest["results"], newest["results"], strict=True):
    peers = " | ".join(cell(ratio(old, peer)) for peer in ("jax", "torch"))
    later = f"{new['seconds'] * 1e6:.0f} | {cell(ratio(new, 'jax'))}"
    careful = cell(new["jax"].get("float64", 0) / new["seconds"])
    print(f"| `{old['case']}` | {old['seconds'] * 1e6:.0f} | {peers} | {later} | {careful} |")
