"""Writes the tables and the chart of docs/performance.md, docs/scale.md and the README.

python -m benchmarks.pages
"""

import itertools
import statistics

import matplotlib
from matplotlib.figure import Figure

from . import stored, table
from .markdown import ROOT, filled, number
from .markdown import table as grid

RUNS = {"AVX-512": "cpu", "AVX2": "cpu_avx2"}
PAPER_STYLE = "paper style"


def in_groups(run, *groups):
    return [result for result in table.races(run) if result["group"] in groups]


def headline(run):
    """Each op and step once, against rivals that are not our own."""
    found = {}
    for result in in_groups(run, "ops", "steps"):
        if not any(name.startswith("our ") for name in result["calls"]):
            found.setdefault(result["name"].split(",")[0], result)
    return found


def chart(runs):
    results, height = headline(runs["AVX-512"]), 0.8 / len(runs)
    results = {n: r for n, r in results.items() if all(r["name"] in run for run in runs.values())}
    axes = Figure(figsize=(7.5, 7.5), layout="constrained").subplots()
    for place, (label, run) in enumerate(runs.items()):
        ratios = [table.fastest(run[result["name"]])[1] for result in results.values()]
        rows = [row + (place + 0.5) * height - 0.4 for row in range(len(results))]
        bars = axes.barh(rows, ratios, height, label=label)
        axes.bar_label(bars, fmt="%.1f", label_type="center", color="white", size=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_yticks(range(len(results)), results)
    axes.set(xlabel="times faster than the fastest rival", ylim=(len(results) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    axes.figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        axes.figure.savefig(ROOT / "docs/speed.svg", metadata={"Date": None, "Creator": None})


def times(result, rival=None):
    ratios = table.ratios(result)
    rival = rival or next(iter(ratios))
    return f"{ratios[rival]:.1f}x" if rival in ratios else ""


def sweep(run):
    """For each op or step, the spread of its ratios over the sizes."""

    def work(result):
        return result["name"].split(",")[0]

    def row(name, results):
        found = sorted((table.fastest(result)[1], result["name"]) for result in results)
        ratios = found[0][0], statistics.median(ratio for ratio, _ in found), found[-1][0]
        worst = found[0][1].removeprefix(f"{name}, ")
        return name, len(found), *(f"{ratio:.1f}x" for ratio in ratios), worst

    groups = itertools.groupby(sorted(in_groups(run, "sweep", "steps"), key=work), work)
    header = ["Work", "Races", "Lowest", "Median", "Highest", "The lowest's sizes"]
    return grid(header, itertools.starmap(row, groups))


def lost(runs):
    for label, run in runs:
        for result in table.races(run):
            rival, ratio = table.fastest(result)
            if ratio < 1:
                ours, theirs = (number(result["calls"][name]["ms"]) for name in (table.OURS, rival))
                yield result["name"], label, ours, f"{rival}, {theirs}", f"{ratio:.2f}x"


def commands(found):
    rows = ((f"`{c}`", f"{r['seconds']:.1f}", f"{r['peak_gb']:.2f}") for c, r in found.items())
    return grid(["Command", "Seconds", "Peak GB"], rows)


def features(found):
    def cells(each):
        in_python = [number(1e3 * each[call]) for call in ("first", "next") if call in each]
        command = f"{number(each['seconds'])} ({each['peak_gb']:.1f})" if "seconds" in each else ""
        return command, " / ".join(in_python)

    ways = "command, s (peak GB)", "Python, ms"
    header = ["Feature", *(f"{log.capitalize()}: {way}" for log in found for way in ways)]
    rows = (
        [name, *(cell for log in found.values() for cell in cells(log[name]))]
        for name in found["small"]
    )
    return grid(header, rows)


def performance(runs, swept, whole):
    (main, avx2), alone = runs.values(), whole["shared cores"]["one"]
    return {
        "machines": table.machines(*(run["machine"] for run in runs.values())),
        "lost": grid(
            ["Work", "Instructions", "Ours, ms", "Rival, ms", "Ratio"],
            lost([*runs.items(), ("AVX-512", swept)]),
        ),
        "sweep": sweep(swept),
        "large": table.rows(in_groups(swept, "encoder"), swept["machine"]),
        "features": features(stored.read("features")),
        "trainings": grid(
            ["Model and data", "Seconds", "Peak GB", "Estimate, GB", "Folder, MB"],
            ((name, *map(number, each.values())) for name, each in whole["trainings"].items()),
        ),
        "shared": grid(
            ["Runs", "Seconds", "Against one alone"],
            ((n, f"{s:.1f}", f"{s / alone:.2f}x") for n, s in whole["shared cores"].items()),
        ),
        **{
            group: table.rows(in_groups(main, group), main["machine"])
            for group in ("ops", "encoder", "steps", "drop_in", "pipeline")
        },
        "avx2": table.rows(table.races(avx2), avx2["machine"]),
    }


def scale(found):
    def cases(kind):
        return [(name.split()[1:], each) for name, each in found.items() if name.startswith(kind)]

    stages = ["read", "step", "validate", "compare", "recommend", "peak_gb", "estimate_gb"]
    runs = sorted(cases("run "), key=lambda case: (case[0][0], int(case[0][1])))
    return {
        "runs": grid(
            [
                "Model",
                "Edges",
                "Before",
                "Step",
                "Validate",
                "Ending",
                "Recommend",
                "Peak GB",
                "Estimate",
                "Step, ns an edge",
            ],
            (
                [
                    model,
                    f"{m}M",
                    *(number(run[s]) for s in stages),
                    number(1e3 * run["step"] / int(m)),
                ]
                for (model, m), run in runs
            ),
        ),
        "commands": commands(found["commands"]),
        "steps": ranked_steps(cases("steps ")),
        "ranks": ranked_commands({int(count): each for (count,), each in cases("ranks ")}),
    }


def ranked_steps(cases):
    header = ["Preset", "Data", "One thread", "Two threads", "Two ranks", "Gain", "No overlap"]
    rows = (
        [
            *case,
            *(number(step[way]) for way in ("one", "threads", "ranks")),
            f"{step['one'] / step['ranks']:.2f}x",
            number(step["waiting"]),
            number(step["bytes"] / 1e6),
        ]
        for case, step in cases
    )
    return grid([*header, "MB summed"], rows)


def ranked_commands(found):
    """Four ranks have only two cores, so their times say nothing."""

    def cells(count, command):
        own, one = found[count][command], found[1][command]
        seconds = f"{number(own['seconds'])} ({one['seconds'] / own['seconds']:.2f}x)"
        return seconds * (
            count <= 2
        ), f"{own['peak_gb']:.2f} ({own['peak_gb'] / one['peak_gb']:.0%})"

    header = ["Processes", "`train`, seconds", "Peak GB", "Test Recall@20"]
    rows = (
        [n, *cells(n, "train"), f"{found[n]['train']['recall']:.4f}", *cells(n, "recommend")]
        for n in sorted(found)
    )
    return grid([*header, "`recommend --all`, seconds", "Peak GB"], rows)


if __name__ == "__main__":
    runs = {label: stored.read(name) for label, name in RUNS.items()}
    chart(runs)
    pages = {
        "docs/performance.md": performance(runs, stored.read("sweep"), stored.read("whole")),
        "docs/scale.md": scale(stored.read("scale")),
    }
    for page, tables in pages.items():
        (ROOT / page).write_text(filled(page, tables))
