"""What scores say of themselves: what was scored and on what, what was left out, and what a reader must know."""

import itertools
from collections.abc import Sequence

import xarray as xr

from formats.made import Made
from model import Forecaster
from support.errors import UserError
from support.periods import within
from support.variables import Channel
from workflow.climatology import Climatology
from workflow.contest import Contest, Entries, name_left_out, trained_on


def caveat(entry: Forecaster | Made, contest: Contest, channels: Sequence[Channel]) -> str:
    store, starts = contest.store, contest.starts
    times = contest.valid_times(starts)[contest.has_truth(starts)]
    notes = ["trained on these dates"] if within(times, trained_on(entry)).any() else []
    if isinstance(entry, Made):
        notes += contest.findings[entry].notes(channels)
    else:
        record = entry.record
        if not record.finished:
            notes.append(f"unfinished, at step {record.step:,} of {record.steps:,}")
        if record.fingerprint and not store.holds(record.periods.train, record.fingerprint):
            notes.append("trained on other data than this store holds")
    return "; ".join(notes)


def name_blanks(blanks: Sequence[Channel], entries: Entries, contest: Contest) -> None:
    """Say which forecast turned out to have no values of some channels: the one that lacks the most."""
    files, why = {name: entry for name, entry in entries.items() if isinstance(entry, Made)}, {}
    for channel in blanks if files else ():
        name = max(files, key=lambda name: len(contest.findings[files[name]].lacking[channel]))
        is_total = any(field.summed for field in files[name].fields if field.name == channel.name)
        fault = files[name].faults.get(channel.name, "gives no totals over 6 hours" if is_total else "has no values")
        why[channel] = f"in {name} it {fault}"
    name_left_out(why)
    if len(blanks) == len(contest.channels):
        raise UserError(f"these forecasts and {contest.store.path} have no values in common")


def described(
    scores: xr.Dataset, entries: Entries, contest: Contest, climatology: Climatology | None, members: int
) -> xr.Dataset:
    """The channels that have any score, with the scores' attributes and caveats."""
    store, names, kept = contest.store, scores.model.values, (scores.area_scored > 0).any(["region", "lead_hours"])
    name_blanks(list(itertools.compress(contest.channels, ~kept.values)), entries, contest)
    channels = list(itertools.compress(contest.channels, kept.values))
    scores = scores.isel(channel=kept.values, shown=kept.sel(channel=scores.shown).values)
    sizes = dict.fromkeys(names, 1)
    for name, entry in entries.items():
        sizes[name] = entry.members if isinstance(entry, Made) else members if entry.design.is_ensemble else 1
    scores["ensemble_size"] = "model", list(sizes.values())
    scores["caveat"] = "model", [caveat(entries[name], contest, channels) if name in entries else "" for name in names]
    for channel, values in store.static_fields().items():
        if channel.name == "land_sea_mask":
            scores[channel.name] = ("latitude", "longitude"), values
    scores.attrs.update(grid=str(store.grid), store=store.path.resolve().name, synthetic=int(store.synthetic))
    scores.attrs.update(test_period=str(contest.test), starts=len(contest.starts), members=max(sizes.values()))
    scores.attrs.update(box=" ".join(map(str, contest.regions.get("box", ()))))
    return scores.assign_attrs(climatology.attributes() if climatology else dict(climatology="none"))
