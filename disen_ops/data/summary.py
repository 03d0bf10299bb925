"""What was read, in words."""

from typing import Any


def describe(summary: dict[str, Any]) -> list[str]:
    """What was read, from a split's summary."""
    if "domains" in summary:
        shared = "in both: {shared_users:,} users ({overlapping_training_users:,} train in both)"
        return [
            *(line for domain in summary["domains"] for line in describe(domain)),
            shared.format(**summary),
        ]
    protocol = summary["protocol"]
    lines = [
        "{name}: {users:,} users, {items:,} items, {interactions:,} interactions"
        " ({train:,} train, {valid:,} valid, {test:,} test)".format(**summary)
    ]
    if protocol.get("columns"):
        lines.append(
            "  columns: "
            + ", ".join(f"{role} = {name}" for role, name in protocol["columns"].items())
        )
    if protocol.get("dropped"):
        lines.append(
            "  dropped rows: " + ", ".join(f"{n:,} {why}" for why, n in protocol["dropped"].items())
        )
    if "validation" in protocol:
        lines.append(f"  validation: {protocol['validation']}")
    if summary["untrained_users"] or summary["untrained_items"]:
        lines.append(
            "  with no training edge: {untrained_users:,} users ({untrained_users_in_test:,} in"
            " test), {untrained_items:,} items ({untrained_items_in_test:,} in test)".format(
                **summary
            )
        )
    return lines
