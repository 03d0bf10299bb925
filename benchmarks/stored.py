"""The files in results/."""

import json
import re
import sys
from pathlib import Path


def path(name):
    return Path(__file__).parent / f"results/{name}.json"


def read(name):
    return json.loads(path(name).read_text()) if path(name).exists() else {}


def write(file, content):
    """Five significant digits, and a line for each measurement."""
    rounded = json.loads(json.dumps(content), parse_float=lambda text: float(f"{float(text):.5g}"))
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in rounded.items())
    file.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def measure(name, plan):
    """Runs the plan's functions whose names match the command line, saving after each."""
    for case in filter(re.compile("".join(sys.argv[1:])).search, plan):
        print(case, found := plan[case](), flush=True)
        write(path(name), read(name) | {case: found})
