"""Draws docs/speed.svg from the benchmark's JSON, and HierarchicalKV's column of benchmarks.md."""

import argparse
import json
import re
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[2] / "docs"
DIMS = (8, 32, 64, 128)
OUR_COLOR, THEIR_COLOR = "#e4572e", "#4c78a8"

# Each panel's title, case, and the case that moves the same rows with no index.
PANELS = (
    ("find", "find", "floor_gather"),
    ("find_or_insert, a tenth new", "find_or_insert_90", "floor_gather"),
    ("insert_or_assign, resident", "upsert_resident", "floor_scatter"),
    ("insert_or_assign, all new", "upsert_new", "floor_scatter"),
)


def own_times(results: Path) -> dict[str, float]:
    cases = json.loads(results.read_text())["benchmarks"]
    return {case["name"].split("/iterations")[0]: case["real_time"] for case in cases}


def their_times() -> dict[str, float]:
    page = (DOCS / "benchmarks.md").read_text()
    rows = re.findall(r"^\| `(\S+)` \| [\d,]+ \| ([\d,]+) \|", page, re.MULTILINE)
    return {name: float(time.replace(",", "")) for name, time in rows}


def draw(ours: dict[str, float], theirs: dict[str, float]) -> Figure:
    figure = Figure((10, 3), layout="constrained")
    panels = figure.subplots(1, len(PANELS), sharey=True)
    for axes, (title, case, floor) in zip(panels, PANELS, strict=True):
        series = (
            ("HierarchicalKV", THEIR_COLOR, theirs, case),
            ("EmberKV", OUR_COLOR, ours, case),
            ("Floor: moving the rows alone", "#b0b0b0", ours, floor),
        )
        for shift, (label, color, times, name) in enumerate(series, -1):
            places = [place + 0.28 * shift for place in range(len(DIMS))]
            heights = [times[f"{name}/dim:{dim}/load:100"] for dim in DIMS]
            axes.bar(places, heights, 0.28, label=label, color=color)
        axes.set_title(title, fontsize="medium")
        axes.set_xticks(range(len(DIMS)), [f"dim {dim}" for dim in DIMS], fontsize="small")
    panels[0].set_ylabel("µs a call; lower is better")
    panels[0].legend(frameon=False, fontsize="small")
    return figure


def save(figure: Figure, path: Path) -> None:
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from --benchmark_out, with the default shapes")
    results = parser.parse_args().results
    try:
        figure = draw(own_times(results), their_times())
    except KeyError as missing:
        parser.error(f"there is no figure for {missing}")
    save(figure, DOCS / "speed.svg")


if __name__ == "__main__":
    main()
