"""Charts as inline images. The user's text goes in the page around them, never in a chart."""

import base64
import html
import io
from collections.abc import Mapping, Sequence
from typing import Any

try:
    from matplotlib.figure import Figure
except ImportError:
    raise ValueError('the report needs matplotlib: pip install -e ".[report]"') from None


def _axes(x_label: str, y_label: str, height: float = 3.3) -> Any:
    axes = Figure(figsize=(5.2, height), layout="constrained").subplots()
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _image(axes: Any, caption: str) -> str:
    if axes.get_legend_handles_labels()[0]:
        axes.figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize="small")
    axes.figure.savefig(picture := io.BytesIO(), format="svg", metadata={"Date": None})
    source, caption = base64.b64encode(picture.getvalue()).decode(), html.escape(caption)
    return (
        f'<figure><img alt="{caption}" src="data:image/svg+xml;base64,{source}">'
        f"<figcaption>{caption}</figcaption></figure>"
    )


def curves(
    series: Mapping[str, Sequence[float]], y_label: str, caption: str, kept: int | None
) -> str:
    axes = _axes("epoch", y_label)
    for name, values in series.items():
        axes.plot(range(1, len(values) + 1), values, marker=".", label=name)
    if kept:
        axes.axvline(kept, color="grey", linestyle=":", label="kept")
    axes.xaxis.get_major_locator().set_params(integer=True)
    return _image(axes, caption)


def bars(series: Mapping[str, Mapping[str, float]], labels: tuple[str, str], caption: str) -> str:
    """Every series has a value for each of the same groups."""
    axes, width = _axes(*labels), 0.8 / len(series)
    for place, (name, values) in enumerate(series.items()):
        middles = [group + (place + 0.5) * width - 0.4 for group in range(len(values))]
        axes.bar(middles, list(values.values()), width, label=name)
        axes.set_xticks(range(len(values)), list(values))
    return _image(axes, caption)


def spans(values: Mapping[str, Sequence[float]], x_label: str, caption: str) -> str:
    """Shares with their intervals, as (value, low, high). The first stands out."""
    axes = _axes(x_label, "", 0.7 + 0.35 * len(values))
    for place, (value, low, high) in enumerate(values.values()):
        axes.barh(place, value, 0.65, color="#b9c0c9" if place else "C0")
        axes.plot([low, high], [place, place], color="black", marker="|")
    axes.set_yticks(range(len(values)), values)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter(lambda share, _: f"{100 * share:.3g}%")
    return _image(axes, caption)
