"""Scores as printed tables."""

from collections.abc import Iterable, Iterator

import numpy as np
import xarray as xr
from tqdm import tqdm

from support.errors import listed
from support.variables import BASELINES, Channel, marked

Row = tuple[str, Iterable[str]]
PRINTED_LEADS = 6, 24, 72, 120, 240


def table(title: str, columns: Iterable[str], rows: Iterable[Row], names: Iterable[str], cell_width: int = 12) -> str:
    width = max(map(len, names)) + 4
    lines = (f"{head:{width}}" + "".join(f"{x:>{cell_width}}" for x in cells) for head, cells in [("", columns), *rows])
    return "\n".join(["", title, *(line.rstrip() for line in lines)])


def reported_region(scores: xr.Dataset) -> str:
    return "box" if "box" in scores.region else "global"


def printed(scores: xr.Dataset) -> xr.Dataset:
    """The scores at a few leads, in the box if there is one and otherwise global."""
    every = scores.lead_hours.values.tolist()
    leads = sorted({lead for lead in (*PRINTED_LEADS, every[-1]) if lead in every})
    return scores.sel(region=reported_region(scores), lead_hours=leads)


def score_table(scores: xr.Dataset, metric: str) -> str:
    names = [n for n in scores.model.values if metric == "rmse" or scores[metric].sel(model=n).notnull().any()]
    most = scores.starts_scored.max("channel")
    rows: list[Row] = [("starts", map(str, most.values))]
    for channel in scores.shown.values:
        own = scores.sel(channel=channel)
        truth = f"mean {own.truth_mean.values[0]:.6g}, standard deviation {own.truth_std.values[0]:.5g}"
        rows.append((f"{channel} in {own['units'].item()} (truth: {truth})", []))
        rows += [(f"  {name}", [f"{x:.5g}" for x in own[metric].sel(model=name).values]) for name in names]
        if (own.starts_scored < most).any():
            rows.append(("  starts", map(str, own.starts_scored.values)))
        if (own.area_scored < 1 - 1e-9).any():
            rows.append(("  points", [f"{np.floor(1e4 * x + 1e-6) / 100:.2f}%" for x in own.area_scored.values]))
    title = marked(f"{scores.region.item()} {metric.upper()}", scores.synthetic)
    return table(title, [f"{lead} h" for lead in scores.lead_hours.values], rows, scores.model.values)


def brier_table(scores: xr.Dataset) -> str:
    rows: list[Row] = []
    for event in scores.event.values:
        own = scores.sel(event=event)
        frequency = (own.bin_share * own.bin_frequency).sel(model="persistence").sum("bin").values[0]
        rows.append((f"{event} (truth: in {100 * frequency:.3g}% of cases)", []))
        rows += [(f"  {name}", [f"{x:.4g}" for x in own.brier.sel(model=name).values]) for name in scores.model.values]
    title = marked(f"{scores.region.item()} BRIER", scores.synthetic)
    return table(title, [f"{lead} h" for lead in scores.lead_hours.values], rows, scores.model.values)


def score_tables(scores: xr.Dataset, metric: str | None = None) -> Iterator[str]:
    """That of one metric; or else the RMSE's, and those of any ensemble and events."""
    for name in [metric] if metric else [name for name in ("rmse", "crps", "spread_skill", "brier") if name in scores]:
        if name not in scores:
            yield f"\n{name} " + ("needs an --event" if name == "brier" else "is not defined for these forecasts")
        else:
            yield brier_table(printed(scores)) if name == "brier" else score_table(printed(scores), name)


def difference_table(scores: xr.Dataset, fewest_starts: int) -> str:
    first, *others = [name for name in scores.model.values if name not in BASELINES]
    rows: list[Row] = []
    for channel in scores.shown.values:
        rows.append((f"{channel} in {scores['units'].sel(channel=channel).item()}", []))
        for name in others:
            own = scores.sel(shown=channel, model=name)
            margins = own.get("difference_high", np.nan) - own.difference
            pairs = zip(own.difference.values, margins.values, strict=True)
            rows.append((f"  {name}", [f"{x:+.3g}" + (f" ± {by:.2g}" if by >= 0 else "") for x, by in pairs]))
    if "difference_high" in scores:
        note = "The 95% interval covers the luck of these starts. It does not cover the seed: compare several of those."
    else:
        note = f"An interval needs {fewest_starts} starts, so any of these may be noise: of the starts, or of the seed."
    title = f"{scores.region.item()} RMSE less that of {first}\n{note}"
    return table(title, [f"{lead} h" for lead in scores.lead_hours.values], rows, scores.model.values, 22)


def has_seeds(scores: xr.Dataset) -> bool:
    """Whether some group has several runs."""
    return scores.sizes["group"] < (scores.seed_group != "").sum().item()


def group_table(scores: xr.Dataset) -> str:
    """Each group of seeds: its mean, its range, and how far its mean is from the first group's."""
    groups = scores.group.values.tolist()
    seeds = [int((scores.seed_group == group).sum()) for group in groups]
    names = [f"{group} ({n} seeds)" if n > 1 else group for group, n in zip(groups, seeds, strict=True)]
    title, parts = f"{scores.region.item()} RMSE, beside that of {groups[0]}", {}
    if has_seeds(scores):  # or else the tables above have each variable
        title += "\nRuns that differ only in their seed are one group."
        title += " Where two ranges overlap, the difference may be luck."
        for channel in scores.shown.values:
            parts[f"{channel} in {scores['units'].sel(channel=channel).item()}"] = scores.group_rmse.sel(shown=channel)
    headline = f"headline mean: the {scores.sizes['shown']} variables above, each as a share of {groups[0]}'s"
    rows: list[Row] = []
    for heading, part in (parts | {headline: scores.group_headline}).items():
        rows.append((heading, []))
        values = part.transpose("group", "statistic", "lead_hours").values
        for i, (mean, low, high) in enumerate(values):
            with np.errstate(divide="ignore", invalid="ignore"):
                changes = mean / values[0, 0] - 1
            cells = [f"{x:.4g}" + (f" ({change:+.1%})" if i else "") for x, change in zip(mean, changes, strict=True)]
            rows.append((f"  {names[i]}", cells))
            if seeds[i] > 1:
                rows.append(("    range", [f"{a:.4g} to {b:.4g}" for a, b in zip(low, high, strict=True)]))
    columns = [f"{lead} h" for lead in scores.lead_hours.values]
    return table(marked(title, scores.synthetic), columns, rows, [*names, "  range"], 24)


def skill_table(scores: xr.Dataset) -> str:
    """The skill at a few leads, and its means over the Otter paper's two ranges where the reference spans them."""
    known = scores.reference_rmse.dropna("lead_hours", how="all").lead_hours.values.tolist()
    columns = {f"{lead} h": [lead] for lead in known if lead in PRINTED_LEADS or len(known) <= 6}
    title = f"{scores.skill_region} skill against {scores.reference}, averaged over {scores.skill_channels}"
    for first, last in (6, 24), (24, 72):
        if first in known and last in known:
            columns[f"{first}-{last} h"] = within = [lead for lead in known if first <= lead <= last]
            title += f"\n{first}-{last} h is the mean over {', '.join(map(str, within))} h"
    means = [scores.skill.sel(lead_hours=within).mean("lead_hours", skipna=False) for within in columns.values()]
    rows = [(f"  {name}", [f"{x.sel(model=name).item():+.2%}" for x in means]) for name in scores.model.values]
    return table(title, columns, rows, scores.model.values)


def cost_table(cost: xr.Dataset) -> str:
    """For each model; with several, also how much cheaper its forecast is than the first's."""
    cost = cost.sel(model=cost.parameters.notnull())
    work, wait = cost.forecast_tflop.values, cost.forecast_seconds.values
    columns = {
        "parameters": [f"{x:,.0f}" for x in cost.parameters.values],
        "training": [tqdm.format_interval(3600 * x) if x >= 0 else "unknown" for x in cost.training_hours.values],
        "TFLOP": [f"{x:.3g}" for x in work],
        "seconds": [f"{x:.3g}" for x in wait],
    }
    if len(work) > 1:
        columns["less work"] = [f"{x:.2f} x" for x in work[0] / work]
        columns["faster"] = [f"{x:.2f} x" for x in wait[0] / wait]
    rows = [(f"  {name}", cells) for name, *cells in zip(cost.model.values, *columns.values(), strict=True)]
    title = "size, training time with any parent's or teacher's, and one ten-day forecast here"
    return table(title, columns, rows, cost.model.values, 14)


def report(scores: xr.Dataset, metric: str | None, fewest_starts: int) -> None:
    print(*score_tables(scores, metric), sep="\n")
    if "group" in scores:
        if not has_seeds(scores):
            print(difference_table(printed(scores), fewest_starts))
        print(group_table(printed(scores)))
    if "skill" in scores:
        print(skill_table(scores))
    if scores.parameters.count():
        print(cost_table(scores))
    for name, broken in zip(scores.model.values, scores.non_finite_starts.values, strict=True):
        if broken.any():
            first = scores.lead_hours.values[np.argmax(broken > 0)]
            print(f"\nNOT FINITE: {broken.max()} of {scores.starts} forecasts by {name}, the first at {first} h")
    for line in caveats(scores):
        print(f"\nNOTE: {line}")


def caveats(scores: xr.Dataset) -> list[str]:
    return [f"{note.model.item()}: {note.item()}" for note in scores.get("caveat", []) if note.item()]


def report_left_out(reasons: dict[Channel, str]) -> None:
    """A line for each reason, with each variable and its levels."""
    for reason in dict.fromkeys(reasons.values()):
        channels = [channel for channel in reasons if reasons[channel] == reason]
        levels = {name: [f"{c.level:g}" for c in channels if c.name == name and c.level] for name, _, _ in channels}
        names = [f"{name} ({listed(own, 3)} hPa)" if own else name for name, own in levels.items()]
        print(f"not scored, as {reason}: {', '.join(names)}")
