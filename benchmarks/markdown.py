"""Tables, and their places in a page: under a line `<!-- name -->`."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def table(header, rows):
    return "\n".join(
        f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows]
    )


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def filled(page, tables):
    return re.sub(
        r"(<!-- (\w+) -->\n)(\|.*\n)*",
        lambda found: f"{found[1]}{tables[found[2]]}\n",
        (ROOT / page).read_text(),
    )
