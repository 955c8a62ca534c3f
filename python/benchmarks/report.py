"""Turns the results of training_step.py into Markdown."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

Results = dict[str, Any]

OURS = "EmberKV"
MODES = {"graph": "In a CUDA graph", "eager": "Eager, in a loop"}


class Pair(NamedTuple):
    """EmberKV's times and those of a peer's fastest variant. A missing side is empty."""

    case: str
    evaluation: bool
    ours: dict[str, Any]
    theirs: dict[str, Any]
    variant: str

    @property
    def ratio(self) -> float | None:
        return _ratio(self.theirs.get("us"), self.ours.get("us"))


def pairs(results: Results, mode: str, peer: str) -> Iterator[Pair]:
    for kind in ("step", "evaluation"):
        for name, case in results["cases"].items():
            if times := case.get("times", {}).get(f"{kind}, {mode}"):
                variants = {each: times[each]["us"] for each in times if each.startswith(peer)}
                best = min(variants, key=variants.__getitem__, default="")
                variant = best.partition(", ")[2]
                yield Pair(name, kind != "step", times.get(OURS, {}), times.get(best, {}), variant)


def brief(name: str, results: Results) -> str:
    """A line for a case as soon as it is done."""
    figures = [
        f"{mode} {_number(pair.ours.get('us'))} us"
        for mode in MODES
        for pair in pairs(results, mode, OURS)
        if pair.case == name and not pair.evaluation
    ]
    return ", ".join([name, *figures])


def markdown(results: Results) -> str:
    machine, settings = dict(results["machine"]), results["settings"]
    facts = [machine.pop("device"), *(f"{name} {version}" for name, version in machine.items())]
    if settings["shrink"] > 1:
        facts.append(f"all sizes divided by {settings['shrink']}")
    names = {"fbgemm": "FBGEMM", "torch": "nn.EmbeddingBag"}
    peers = [names[each] for each in settings["systems"] if each in names] or ["FBGEMM"]
    parts = [
        f"{', '.join(facts)}. Times are microseconds a step.",
        *_profiles(results),
        *(_comparison(results, mode, peer) for peer in peers for mode in MODES),
        _other_steps(results),
        _memory(results),
        "\n".join(
            f"- FAILED: `{name}`, {what}: {error}"
            for name, case in results["cases"].items()
            for what, error in case["errors"].items()
        ),
    ]
    return "\n\n".join(filter(None, parts))


def _comparison(results: Results, mode: str, peer: str) -> str:
    found = [*pairs(results, mode, peer)]
    rows = [
        [
            f"Evaluation, `{pair.case}`" if pair.evaluation else f"`{pair.case}`",
            _number(pair.ours.get("us")),
            _number(pair.theirs.get("us")),
            _number(pair.ratio, 2),
            _number(pair.ours.get("host_us")),
            _number(pair.theirs.get("host_us")),
            pair.variant,
        ]
        for pair in found
    ]
    if len(ratios := [pair.ratio for pair in found if pair.ratio]) > 1:
        mean = _number(geometric_mean(ratios), 2)
        rows.append([f"Geometric mean of {len(ratios)}", "", "", mean, "", "", ""])
    hosts = [f"Host, {OURS}", f"Host, {peer}"]
    return _table([MODES[mode], OURS, peer, "Speed-up", *hosts, f"{peer}'s best"], rows)


def _other_steps(results: Results) -> str:
    rows = []
    for name, case in results["cases"].items():
        for what, times in case.get("times", {}).items():
            plain = times.get(OURS, {}).get("us")
            rows += [
                [
                    f"`{name}`, {variant.partition(', ')[2]}, {what.partition(', ')[2]}",
                    _number(times[variant]["us"]),
                    _number(plain),
                    _number(_ratio(times[variant]["us"], plain), 2),
                    _number(times[variant].get("host_us")),
                ]
                for variant in sorted(times)
                if variant.startswith(f"{OURS}, ")
            ]
    return _table([f"Other steps of {OURS}", "Time", "The plain step", "Ratio", "Host"], rows)


def _memory(results: Results) -> str:
    rows = []
    for name, case in results["cases"].items():
        if peaks := case.get("memory"):
            ours = peaks.get(OURS)
            theirs = min([peaks[each] for each in peaks if each.startswith("FBGEMM")], default=None)
            figures = _number(ours), _number(theirs), _number(_ratio(ours, theirs), 2)
            rows.append([f"`{name}`", *figures, _number(case.get("left_by_filling_mib"))])
    heads = ["Peak MiB beyond the full tables", OURS, "FBGEMM", "Ratio", f"Left by filling {OURS}"]
    return _table(heads, rows)


def _profiles(results: Results) -> Iterator[str]:
    for name, case in results["cases"].items():
        for variant, kernels in case.get("profiles", {}).items():
            total = "All", sum(each[1] for each in kernels), sum(each[2] for each in kernels)
            rows = [[each, f"{count:g}", _number(us, 1)] for each, count, us in [*kernels, total]]
            yield _table([f"`{name}`: {variant}", "Launches", "Time"], rows)


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Empty columns are left out."""
    if not rows:
        return ""
    kept = [column for column in range(len(heads)) if any(row[column] for row in rows)]
    head, *body = [f"| {' | '.join(row[column] for column in kept)} |" for row in [heads, *rows]]
    return "\n".join([head, "|---|" + "--:|" * (len(kept) - 1), *body])


def _ratio(time: float | None, other: float | None) -> float | None:
    return time / other if time and other else None


def _number(value: float | None, decimals: int = 0) -> str:
    return "" if value is None else f"{value:,.{decimals}f}"
