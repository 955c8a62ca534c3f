"""Draws docs/step.svg, EmberKV beside FBGEMM, from the JSON of training_step.py."""

import argparse
import json
from pathlib import Path

from chart import DOCS, OUR_COLOR, THEIR_COLOR, save
from matplotlib.figure import Figure
from report import MODES, Pair, pairs


def draw(by_title: dict[str, list[Pair]]) -> Figure:
    figure = Figure((10, 3.4), layout="constrained")
    panels = figure.subplots(1, len(by_title), sharey=True, squeeze=False)[0]
    for axes, (title, found) in zip(panels, by_title.items(), strict=True):
        places = range(len(found))
        series = (
            ("FBGEMM", THEIR_COLOR, -0.2, [pair.theirs["us"] for pair in found]),
            ("EmberKV", OUR_COLOR, 0.2, [pair.ours["us"] for pair in found]),
        )
        for label, color, shift, heights in series:
            axes.bar([place + shift for place in places], heights, 0.4, label=label, color=color)
        for place, pair in enumerate(found):
            top = place, max(pair.ours["us"], pair.theirs["us"])
            text = f"{pair.ratio:.2f}\N{MULTIPLICATION SIGN}"
            axes.annotate(text, top, (0, 2), textcoords="offset points", ha="center", size="small")
        names = [f"{pair.case}, eval" if pair.evaluation else pair.case for pair in found]
        axes.set_xticks(places, names, fontsize="small", rotation=35, ha="right")
        axes.set_title(title, fontsize="medium")
        axes.margins(y=0.12)
    panels[0].set_ylabel("µs a step; lower is better")
    panels[0].legend(frameon=False, fontsize="small")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from --json")
    parser.add_argument("--output", type=Path, default=DOCS / "step.svg")
    arguments = parser.parse_args()
    results = json.loads(arguments.results.read_text())
    by_title = {
        title: found
        for mode, title in MODES.items()
        if (found := [pair for pair in pairs(results, mode, "FBGEMM") if pair.ratio])
    }
    if not by_title:
        parser.error("no case has figures for both EmberKV and FBGEMM")
    save(draw(by_title), arguments.output)


if __name__ == "__main__":
    main()
