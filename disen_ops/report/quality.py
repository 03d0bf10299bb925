"""What is served, how it compares, and for whom it works."""

from collections.abc import Iterator
from typing import Any

from disen_ops.data.problem import caveat_of
from disen_ops.evaluation.breakdown import Breakdown
from disen_ops.evaluation.comparison import section_of, tabulated, with_repeats
from disen_ops.evaluation.statistics import FEWEST_USERS, intervals
from disen_ops.report import charts
from disen_ops.report.markup import row_of, table, tag
from disen_ops.serving.recommender import Recommender

_SCORERS = {
    "model": ("the model", "patterns of taste, learned from everyone's histories"),
    "walk": ("the item walk", "what people who had the same items also had"),
    "blend": (
        "the blend",
        "a learned model of taste, joined with what people who had the same items also had",
    ),
    "popularity": ("popular items", "the same list for everyone"),
    "overlap_popularity": ("items popular in both", "one list, from the users of both domains"),
    "recent_popularity": ("recently popular items", "one list for everyone, of what is had now"),
    "buy_again": ("buy again", "each user's own items, by how often and how lately it had them"),
}
_CRITERIA = {
    "recall@20": "its top 20 held {} of a user's hidden items, on average",
    "hr@10": "it put a hidden item in the top 10 of 1,000 candidates {} of the time",
}
_NDCG = "NDCG also rewards finding them near the top; 1 is perfect."
_GLOSSARY = {
    "recall@20": f"Recall@k is the share of a user's hidden items among the first k. {_NDCG}",
    "hr@10": f"HR@10 is the share of hidden items that make the top 10 of 1,000. {_NDCG} all_items"
    " ranks the whole catalogue, and no_twins leaves out products that both domains list.",
}


def plain_name(scorer: str) -> str:
    return _SCORERS[scorer][0]


class Quality:
    """One domain's figures, from before the run learned the rows that they were read on."""

    def __init__(self, run: Recommender, side: int) -> None:
        self.run, self.side, self.judge = run, side, run.judges[side]
        self.scorers = run.measured[side]
        self.serves, self.criterion = self.scorers.chosen["serves"], self.judge.headline
        self.part, self.figures = tabulated("model", run.metrics)[side] if run.metrics else ("", {})
        if self.part:
            self.results = {
                n: Breakdown(self.judge, self.scorers[n], self.part) for n in self.figures
            }
            self.rows = {name: each.metrics[self.criterion] for name, each in self.results.items()}
            self.users = self.results["model"].users

    def verdict(self) -> Iterator[str]:
        name, about = _SCORERS[self.serves]
        yield tag("p", f"This run serves {name}: {about}.", "lead")
        if not self.part:
            cause = "Nothing was held out" if self.run.metrics else "Its training has not finished"
            yield tag("p", f"{cause}, so there are no figures on how good it is.")
            return
        count, own = len(self.users.unique()), self.rows[self.serves]
        found = _CRITERIA[self.criterion].format(f"{own.mean():.1%}")
        hidden = f"Some items of {count:,} user{'s' * (count > 1)} were hidden from it, and {found}"
        if not (bounds := self._bounds(self.serves)) or count < FEWEST_USERS:
            yield tag("p", f"{hidden}. That is too few users to tell how good it is.")
        else:
            yield tag("p", f"{hidden} (95% interval: {bounds[0]:.1%} to {bounds[1]:.1%}).")
            others = sorted(
                set(self.rows) - {self.serves}, key=lambda n: self.rows[n].mean().item()
            )
            yield f"<ul>{''.join(tag('li', self._against(other)) for other in others)}</ul>"
            if self.part == "valid":
                yield tag(
                    "p",
                    "With no test part, the same rows chose the settings, which flatters them.",
                )
            spans = {
                plain_name(n): (self.rows[n].mean().item(), *(self._bounds(n) or ()))
                for n in [self.serves, *others[::-1]]
            }
            yield row_of(
                charts.spans(spans, self.criterion, "With 95% intervals. Higher is better.")
            )
        if caveat := caveat_of(self.run.learned):
            yield tag("p", f"Note that {caveat}.")
        elif self.scorers.problem.domain.timeline:
            yield tag("p", "The hidden items are those that the users had next, after a date.")
        yield self._table(self.figures, self.serves)
        yield tag("small", _GLOSSARY[self.criterion])
        yield from self._repeats()

    def _table(self, figures: dict[str, dict[str, float]], served: str) -> str:
        labels = {"model": f"the model ({self.run.name})"}
        rows = (
            [labels.get(n, plain_name(n)), *(f"{value:.4f}" for value in row.values())]
            for n, row in figures.items()
        )
        return table([self.part, *figures["model"]], rows, [*figures].index(served))

    def _repeats(self) -> Iterator[str]:
        if again := with_repeats(self.run.metrics):
            chosen = again["selection"][0]
            yield tag("h3", "With repeats")
            yield tag(
                "p",
                f"{chosen['share']:.0%} of what known users had next, they had had before. These"
                " are the figures for lists that may hold a user's own items.",
            )
            yield self._table(tabulated("model", again)[0][1], chosen["serves"])

    def _bounds(self, scorer: str) -> Any:
        """As metrics.json has them, if it does."""
        if not (stored := section_of(self.run.metrics, scorer).get("test_intervals")):
            return intervals({"": self.rows[scorer]}, self.users)[""]
        return (stored[self.judge.problem.name] if self.run.problems[1:] else stored)[
            self.criterion
        ]

    def _against(self, other: str) -> str:
        """Both rank for the same users, so the difference is surer than either figure."""
        gain, name = self.rows[self.serves] - self.rows[other], plain_name(other)
        beside = f"{name}{' alone' * (other in ('model', 'walk'))} ({self.rows[other].mean():.1%})"
        if not gain.any():
            return f"It does exactly as well as {beside}."
        low, high = intervals({"": 100 * gain}, self.users)[""] or (0, 0)
        word = (
            "better than" if low > 0 else "worse than" if high < 0 else "not clearly different from"
        )
        return (
            f"It is {word} {beside}: {100 * gain.mean():+.1f} points ({low:+.1f} to {high:+.1f})."
        )

    def groups(self) -> Iterator[str]:
        if not self.part:
            return
        names = [n for n in dict.fromkeys([self.serves, "model", "popularity"]) if n in self.rows]
        found = {plain_name(n): self.results[n].by_degree() for n in names}
        yield tag("h3", "For whom it works")
        yield row_of(
            charts.bars(
                {name: groups["users"] for name, groups in found.items()},
                ("items in the user's history", self.criterion),
                "From light users to heavy ones.",
            ),
            charts.bars(
                {name: groups["items"] for name, groups in found.items()},
                ("users that the item has had", "share of hidden items found"),
                "From rare items to popular ones.",
            ),
        )
