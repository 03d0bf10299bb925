"""Trains what docs/accuracy.md reports, and writes that page from the stored results.

python -m benchmarks.accuracy train [PATTERN]    trains the runs that are not stored yet
python -m benchmarks.accuracy                    writes the page
"""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from disen_ops.evaluation.comparison import tabulated

from . import graphs, new_users
from .markdown import ROOT, filled, table

STORED, PAGE = ROOT / "benchmarks/results/accuracy.jsonl", ROOT / "docs/accuracy.md"
FOLDERS = {
    "rlmrec-amazon": "rlmrec_amazon",
    "rlmrec-yelp": "rlmrec_yelp",
    "game-video": "cdrib/game_video",
    "sport-cloth": "cdrib/sport_cloth",
}
PUBLISHED = {
    ("rlmrec_amazon", "dccf"): ".1517 / .0943",
    ("rlmrec_amazon", "lightgcn"): ".1411 / .0856",
    ("rlmrec_yelp", "dccf"): ".1249 / .0800",
    ("rlmrec_yelp", "lightgcn"): ".1157 / .0733",
    ("game", "disco"): ".0954 / .0487",
    ("video", "disco"): ".1338 / .0686",
    ("sport", "disco"): ".1072 / .0581",
    ("cloth", "disco"): ".1285 / .0692",
}
DCCF_SWITCHES = "disentangle", "local_mask", "intent_mask", "contrast_intents", "contrast_masks"
DISCO_SWITCHES = "decoder", "learned_prior", "orthogonality", "walk"
VARIANTS = {
    ("dccf", "rlmrec-amazon"): [
        *(f"{s}=false" for s in DCCF_SWITCHES),
        *(f"intents={k}" for k in (32, 64, 256)),
    ],
    ("disco", "game-video"): [
        *(f"{s}=false" for s in DISCO_SWITCHES),
        "contrast_weight=0",
        "decoder_noise=0",
        *(f"intents={k}" for k in (1, 2, 3, 5, 6)),
    ],
}
QUICKER = ["precision=bf16", "--preset=paper", "--preset=paper contrast_method=moments"]
MAIN = [(model, f"rlmrec-{data}") for data in ("amazon", "yelp") for model in ("dccf", "lightgcn")]
MAIN += [("disco", "game-video"), ("disco", "sport-cloth")]
PLAN = [f"{model} {data} {seed}" for model, data in MAIN for seed in range(3)]
PLAN += [f"new {data} 0" for data in ("rlmrec-amazon", "game-video")]
PLAN += [
    f"{model} {data} 0 {change}"
    for (model, data), changes in VARIANTS.items()
    for change in changes
]
PLAN += [f"dccf rlmrec-amazon 0 {change}" for change in QUICKER]


def stored():
    lines = STORED.read_text().splitlines() if STORED.exists() else []
    return {result["run"]: result for result in map(json.loads, lines)}


def train(name):
    model, data, seed, *changes = name.split()
    source, start = graphs.published(FOLDERS[data]) or data, os.times()
    if model == "new":
        return {
            "new": (new_users.two_domains if data == "game-video" else new_users.one_domain)(source)
        }
    with tempfile.TemporaryDirectory() as run:
        command = ["-m", "disen_ops", "train", model, source, "--out", run, "--seed", seed]
        command += [change if change.startswith("--") else f"--set={change}" for change in changes]
        subprocess.run([sys.executable, *command], check=True)
        metrics = json.loads(
            Path(run, "metrics.json").read_text(), parse_float=lambda text: round(float(text), 5)
        )
    metrics["data"] = metrics["data"]["fingerprint"]
    _, _, user, system, wall = (
        after - before for before, after in zip(start, os.times(), strict=True)
    )
    return {
        "seconds": round(min(wall, user + system)),  # leaves out waiting for a shared core
        "threads": torch.get_num_threads(),
        "metrics": metrics,
    }


def figure(values, spread=False):
    text = f"{statistics.mean(values):.4f}".lstrip("0")
    return (
        f"{text} ± {f'{statistics.stdev(values):.4f}'.lstrip('0')}"
        if spread and values[1:]
        else text
    )


def timing(runs):
    threads = "/".join(sorted({str(run["threads"]) for run in runs}))
    return f"{statistics.mean(run['seconds'] for run in runs):.0f} ({threads})"


def main_rows(results, models, names):
    for model, data in MAIN:
        runs = [results[name] for seed in range(3) if (name := f"{model} {data} {seed}") in results]
        for side, chosen in enumerate(
            runs[0]["metrics"]["selection"] if runs and model in models else ()
        ):
            seeds = [tabulated(model, run["metrics"])[side][1] for run in runs]
            for method in [model] if model == "lightgcn" else seeds[0]:
                cells = [figure([seed[method][n] for seed in seeds], n == names[0]) for n in names]
                own = (
                    [PUBLISHED[chosen["domain"], model], len(runs), timing(runs)]
                    if method == model
                    else [""] * 3
                )
                yield [
                    chosen["domain"],
                    f"**{method}**" if method == model else method,
                    *cells,
                    *own,
                ]


def variant_rows(results, model, data, metric, changes=None):
    for change in ["", *(changes or VARIANTS[model, data])]:
        if (run := results.get(f"{model} {data} 0 {change}".strip())) is None:
            yield [f"`{change}`", "not run", "", ""]
            continue
        parts = [run["metrics"][part] for part in ("valid", "test")]
        cells = [
            " / ".join(figure([d[metric]]) for d in ([p] if metric in p else p.values()))
            for p in parts
        ]
        yield [f"`{change}`" if change else "defaults", *cells, timing([run])]


def page(results):
    about = ["Published", "Seeds", "Seconds (threads)"]
    one, two = (
        ["recall@20", "ndcg@20"],
        ["hr@10", "ndcg@10", "no_twins_hr@10", "all_items_recall@10"],
    )
    variants = ["Setting", "Valid", "Test", about[-1]]
    new = [(name, by) for result in results.values() for name, by in result.get("new", {}).items()]
    methods = ["popularity", "model", "walk", "blend"]
    tables = {
        "one": table(
            ["Data", "Method", *one, *about], main_rows(results, ("dccf", "lightgcn"), one)
        ),
        "two": table(["Domain", "Method", *two, *about], main_rows(results, ("disco",), two)),
        "dccf": table(variants, variant_rows(results, "dccf", "rlmrec-amazon", "recall@20")),
        "disco": table(variants, variant_rows(results, "disco", "game-video", "hr@10")),
        "quicker": table(
            variants, variant_rows(results, "dccf", "rlmrec-amazon", "recall@20", QUICKER)
        ),
        "new": table(
            ["Data", *methods], ([name, *(figure([by[m]]) for m in methods)] for name, by in new)
        ),
    }
    return filled(PAGE, tables)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        for name in PLAN:
            if name not in stored() and re.search("".join(sys.argv[2:]), name):
                line = json.dumps({"run": name, **train(name)})
                with STORED.open("a") as file:
                    print(line, file=file)
    else:
        PAGE.write_text(page(stored()))
