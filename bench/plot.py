"""One figure of a results file: at each main shape, every contender's speed as a share of the ceiling."""

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from matplotlib.typing import ColorType

from .case import Measurement
from .report import Results, grouped, median
from .suites import heads, logits

# Each suite's title, and the label of each case that is drawn.
PANELS = {
    "logits": (
        "cross_entropy, against a copy of the same bytes",
        {f"N={n}, V={v}": f"V={v}\nN={n}" for n, v in sorted(logits.SHAPES, key=lambda shape: shape.classes)},
    ),
    "heads": (
        "linear_cross_entropy at N=8192, against three bare matmuls",
        {str(s): f"H={s.hidden}\nV={s.classes}" for s in sorted(heads.SHAPES, key=lambda shape: -shape.hidden)},
    ),
}
OURS = "#1f4e9c"
OTHERS = ("#e69f00", "#8c8c8c", "#56b4e9", "#009e73", "#cc79a7", "#d55e00", *colormaps["Set3"].colors)  # type: ignore[attr-defined]


def draw(axes: Axes, rows: list[Measurement], labels: dict[str, str], colours: dict[str, ColorType]) -> None:
    """Draw one suite: a group of bars for each case in `labels`, with a bar for each contender.

    A new contender is added to `colours`, so that it has the same colour in every panel.
    """
    ceilings = {row["case"]: median(row) for row in rows if row.get("ceiling")}
    cases = [case for case in labels if case in ceilings]
    contenders = grouped([row for row in rows if row["case"] in cases and not row.get("ceiling")], "contender")
    for index, (name, own) in enumerate(contenders.items()):
        width = 0.84 / len(contenders)
        places = [cases.index(row["case"]) - 0.42 + (index + 0.5) * width for row in own]
        shares = [100 * ceilings[row["case"]] / median(row) for row in own]
        colour = colours.setdefault(name, OTHERS[(len(colours) - 1) % len(OTHERS)])
        axes.bar_label(axes.bar(places, shares, width, color=colour, label=name), fmt="%.0f", fontsize=7)
    axes.axhline(100, color="black", linewidth=0.8, linestyle="--")
    axes.set_xticks(range(len(cases)), [labels[case] for case in cases])
    axes.yaxis.set_major_formatter(PercentFormatter())
    axes.set_ylabel("speed, of the ceiling's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)


def figure(results: Results) -> Figure:
    whole = Figure((10.5, 6), layout="constrained")
    colours: dict[str, ColorType] = {"ours": OURS}
    timed = [row for row in results["rows"] if "step_ms" in row]
    for axes, (suite, (title, labels)) in zip(whole.subplots(len(PANELS)), PANELS.items(), strict=True):
        draw(axes, [row for row in timed if row["suite"] == suite], labels, colours)
        axes.set_title(title, loc="left", fontsize=10)
    title = (
        "crossent_triton {crossent_triton} on an {card}: bf16, forward and backward (torch {torch}, Triton {triton})"
    )
    whole.suptitle(title.format(**results["machine"]), fontsize=11)
    return whole
