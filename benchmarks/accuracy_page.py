"""The tables and the chart of docs/accuracy.md, from the results of `benchmarks.accuracy`."""

import statistics

import matplotlib
from matplotlib.figure import Figure

from disen_ops.evaluation.comparison import tabulated

from .markdown import ROOT, filled, table

PAGE = ROOT / "docs/accuracy.md"
ONE_DOMAIN = "rlmrec-amazon", "rlmrec-yelp", "movielens-1m", "lightgcn-gowalla"
TWO_DOMAINS = "game-video", "sport-cloth"
PAPERS = {
    ("dccf", "rlmrec-amazon", "rlmrec"): [".1517 / .0943"],
    ("lightgcn", "rlmrec-amazon", "bpr"): [".1411 / .0856"],
    ("dccf", "rlmrec-yelp", "rlmrec"): [".1249 / .0800"],
    ("lightgcn", "rlmrec-yelp", "bpr"): [".1157 / .0733"],
    ("disco", "game-video", "sampled"): [".0954 / .0487", ".1338 / .0686"],
    ("disco", "sport-cloth", "sampled"): [".1072 / .0581", ".1285 / .0692"],
}
QUICKER = ["--preset=paper", "--preset=paper contrast_method=moments"]
CURVES = {
    "rlmrec-amazon": [
        *(f"dccf {preset}" for preset in ("default", "rlmrec", "paper")),
        *(f"lightgcn {preset}" for preset in ("default", "bpr")),
        "dgcf default",
    ],
    "game-video": [*(f"disco {p}" for p in ("default", "sampled", "paper")), "joint default"],
}


def figure(values, spread=False):
    text = f"{statistics.mean(values):.4f}".lstrip("0")
    return (
        f"{text} ± {f'{statistics.stdev(values):.4f}'.lstrip('0')}"
        if spread and values[1:]
        else text
    )


def seeds(results, model, data, *changes):
    names = (" ".join([model, data, str(seed), *changes]) for seed in range(3))
    return [results[name] for name in names if name in results]


def by_method(runs, side):
    """For each seed, the test figures by method; "served" is what `recommend` uses."""
    found = [tabulated("model", run["metrics"])[side][1] for run in runs]
    served = [run["metrics"]["selection"][side]["serves"] for run in runs]
    return [each | {"served": each[name]} for each, name in zip(found, served, strict=True)]


def main_rows(results, sets, model, rival, names):
    for data in sets:
        runs, others = seeds(results, model, data), seeds(results, rival, data)
        for side, chosen in enumerate(runs[0]["metrics"]["selection"]):
            ours = by_method(runs, side)
            rows = {m: [seed[m] for seed in ours] for m in ours[0] if m not in ("model", "blend")}
            if als := results.get(f"als {data} 0"):
                rows["ALS"] = [als["test"]]
            rows[rival] = [seed["model"] for seed in by_method(others, side)]
            rows[f"**{model}**"] = [seed["model"] for seed in ours]
            rows["**served**"] = rows.pop("served")
            for method, figures in rows.items():
                cells = [figure([each[n] for each in figures], n == names[0]) for n in names]
                yield chosen["domain"], method, *cells, len(figures)


def als_rows(results):
    for data in ONE_DOMAIN:
        seconds, best = max(results[f"als {data} 0"]["curve"], key=lambda point: point[1])
        ours, score = results[f"race {data} 0"]["curve"][-1]
        settings = ", ".join(map(str, results[f"als-settings {data} 0"]["settings"].values()))
        reached = f"{ours:.1f}" if score >= best else "not reached"
        yield data, settings, figure([best]), f"{seconds:.1f}", reached


def paper_rows(results):
    for (model, data, preset), published in PAPERS.items():
        runs = seeds(results, model, data, f"--preset={preset}")
        for side, chosen in enumerate(runs[0]["metrics"]["selection"]):
            own = [seed["model"] for seed in by_method(runs, side)]
            names = ("hr@10", "ndcg@10") if data in TWO_DOMAINS else ("recall@20", "ndcg@20")
            ours = " / ".join(figure([each[n] for each in own]) for n in names)
            yield chosen["domain"], model, f"`{preset}`", ours, published[side]


def variant_rows(results, model, data, metric, changes):
    for change in changes:
        run = results[f"{model} {data} 0 {change}".strip()]
        cells = [
            " / ".join(figure([d[metric]]) for d in ([part] if metric in part else part.values()))
            for part in (run["metrics"]["valid"], run["metrics"]["test"])
        ]
        yield f"`{change}`" if change else "defaults", *cells


def chart(results):
    panels = Figure(figsize=(9, 4.2), layout="constrained").subplots(1, 2)
    for axes, (data, runs) in zip(panels, CURVES.items(), strict=True):
        lines = {each.removesuffix(" default"): f"curve {data} 0 {each}" for each in runs}
        for label, name in (lines | {"ALS": f"als {data} 0"}).items():
            if name in results:
                axes.plot(*zip(*results[name]["curve"], strict=True), marker=".", label=label)
        metric = "HR@10" if data in TWO_DOMAINS else "Recall@20"
        axes.set(xscale="log", xlabel="seconds", ylabel=f"validation {metric}", title=data)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.spines[["top", "right"]].set_visible(False)
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.18)}
        axes.legend(frameon=False, fontsize="small", ncols=4, **below)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        axes.figure.savefig(ROOT / "docs/accuracy.svg", metadata={"Date": None, "Creator": None})
    return axes.figure


def write(results):
    one, two = (
        ["recall@20", "ndcg@20"],
        ["hr@10", "ndcg@10", "no_twins_hr@10", "all_items_recall@10"],
    )
    about, variants = ["Seeds"], ["Setting", "Valid", "Test"]
    new = [(name, by) for result in results.values() for name, by in result.get("new", {}).items()]
    methods = ["popularity", "model", "walk", "blend"]
    tables = {
        "one": table(
            ["Data", "Method", *one, *about],
            main_rows(results, ONE_DOMAIN, "dccf", "lightgcn", one),
        ),
        "two": table(
            ["Domain", "Method", *two, *about],
            main_rows(results, TWO_DOMAINS, "disco", "joint", two),
        ),
        "als": table(
            [
                "Data",
                "ALS's alpha, penalty, factors",
                "Its best",
                "Its seconds",
                "LightGCN's seconds",
            ],
            als_rows(results),
        ),
        "papers": table(["Data", "Model", "Preset", "Ours", "Published"], paper_rows(results)),
        "quicker": table(
            variants, variant_rows(results, "dccf", "rlmrec-amazon", "recall@20", QUICKER)
        ),
        "new": table(
            ["Data", *methods], ([n, *(figure([by[m]]) for m in methods)] for n, by in new)
        ),
    }
    chart(results)
    PAGE.write_text(filled(PAGE, tables))
