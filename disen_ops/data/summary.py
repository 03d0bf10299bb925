"""What was read, in words."""

from typing import Any

_SPLITS = {
    "latest": "each user's latest sessions are held out",
    "time": "by date",
    "random": "at random",
}


def describe(summary: dict[str, Any]) -> list[str]:
    """From the summary of a `Split` or a `CrossSplit`."""
    if "domains" in summary:
        shared = "in both: {shared_users:,} users ({overlapping_training_users:,} train in both)"
        return [
            *(line for domain in summary["domains"] for line in describe(domain)),
            shared.format(**summary),
        ]
    protocol = summary["protocol"]

    def pairs(named: dict[str, Any]) -> str:
        return ", ".join(f"{role} = {name}" for role, name in named.items())

    def counts(counted: dict[str, int]) -> str:
        return ", ".join(f"{count:,} {what or '(empty)'}" for what, count in counted.items())

    dropped, rows = protocol.get("dropped", {}), protocol.get("rows")
    untrained = (
        "{untrained_users:,} users ({untrained_users_in_test:,} in test),"
        " {untrained_items:,} items ({untrained_items_in_test:,} in test)"
    )
    facts = [
        ("files", pairs(protocol.get("files", {}))),
        ("encoding", protocol.get("encoding")),
        ("columns", pairs(protocol.get("columns", {}))),
        ("rows", rows and f"{rows:,} read, {rows - sum(dropped.values()):,} kept"),
        ("dropped rows", counts(dropped)),
        *(
            (
                name,
                counts(types) + f"; choose among them with --where {name}=VALUE" * (len(types) > 1),
            )
            for name, types in protocol.get("events", {}).items()
        ),
        ("split", _SPLITS.get(protocol.get("split"), protocol.get("split"))),
        ("dates", protocol.get("dates")),
        ("validation", protocol.get("validation")),
        (
            "with no training edge",
            (summary["untrained_users"] or summary["untrained_items"])
            and untrained.format(**summary),
        ),
        *(("note", note) for note in protocol.get("notes", [])),
    ]
    return [
        "{name}: {users:,} users, {items:,} items, {interactions:,} interactions"
        " ({train:,} train, {valid:,} valid, {test:,} test)".format(**summary),
        *(f"  {title}: {fact}" for title, fact in facts if fact),
    ]
