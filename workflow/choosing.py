"""Which of the files' channels and times to use: by --vars and --levels, by default, and by what they lack."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from tqdm import tqdm

from formats.fields import Field, Unusable
from formats.frames import Reader, check_orientation
from formats.names import ALIAS_OF
from support.errors import UserError, listed
from support.periods import STEP, Period, list_times, spread
from support.variables import OTTER_STATICS, VARIABLES, Channel, is_named, named_channels

PROBES = 32  # frames that must all have NaN before a channel is given up


def answers_to(variable: Field | Unusable, asked: str) -> bool:
    return asked.lower() == variable.key.lower() or is_named(variable.name, ALIAS_OF.get(asked.lower(), asked))


def usable(found: Sequence[Field | Unusable], asked: Sequence[str] | None) -> list[Field]:
    """The fields. An unusable variable is refused if it was asked for and has no other source, or if all are so."""
    fields = [x for x in found if isinstance(x, Field)]
    faults = [x for x in found if isinstance(x, Unusable)]
    lacking = [name for name in asked or () if not any(answers_to(field, name) for field in fields)]
    for fault in faults:
        if any(answers_to(fault, name) for name in lacking) or all(field.times is None for field in fields):
            raise UserError(f"{fault.source}: {fault.name} {fault.why}")
    for why in dict.fromkeys(fault.why for fault in faults if not asked or any(answers_to(fault, x) for x in asked)):
        names = list(dict.fromkeys(f"{fault.key} in {fault.source}" for fault in faults if fault.why == why))
        print(f"passed over {listed(names)}: it {why.partition(';')[0]}")
    upper = {field.name for field in fields if field.levels != [None]}
    totals = {field.name for field in fields if field.summed}
    for field in fields:  # files in an older layout may not say that it is a total
        field.summed = field.summed or int(field.name in totals)
        if field.name in upper and field.levels == [None]:
            field.name += "_surface"
    return fields


def select(
    fields: Sequence[Field], names: Sequence[str] | None, levels: Sequence[float] | None
) -> tuple[list[Channel], list[Channel]]:
    """The channels and the static fields to keep, in the store's order."""
    held = {channel: field.times is None for field in fields for channel in field.channels()}
    keys = {channel[:2] for channel in held}
    otter = {channel[:2] for channel in named_channels(None, levels) + OTTER_STATICS}
    if not names and keys.issuperset(otter):
        kept = [channel for channel in held if channel[:2] in otter]
    else:
        asked = {field.name for field in fields if not names or any(answers_to(field, name) for name in names)}
        kept = [channel for channel in held if channel.name in asked]
        missing = [name for name in names or () if not any(answers_to(field, name) for field in fields)]
        upper = sorted({channel.name for channel in kept if channel.level})
        missing += [f"{name} at {at:g} hPa" for name in upper for at in levels or () if (name, at) not in keys]
        if levels and not upper:
            missing.append("any variable on pressure levels")
        if missing:
            have = sorted({channel.name for channel in held})
            raise UserError(f"the files lack {', '.join(missing)}. They hold {', '.join(have)}")
        kept = [channel for channel in kept if not levels or channel.level in (None, *levels)]

    for name in {channel.name for channel in kept}:
        if len({(f.channels()[0].units, f.times is None) for f in fields if f.name == name}) > 1:
            raise UserError(f"the files disagree on the units of {name}, or on whether it has a time axis")
    rank = {name: i for i, name in enumerate(VARIABLES)}
    kept.sort(key=lambda channel: (rank.get(channel.name, len(rank)), channel.name, channel.level or 0))
    if all(held[channel] for channel in kept):
        raise UserError(f"only static fields here ({', '.join(map(str, kept))}); add files of weather with a time axis")
    return [channel for channel in kept if not held[channel]], [channel for channel in kept if held[channel]]


def leave_out(channels: Sequence[Channel], asked: bool, why: str) -> None:
    if channels and asked:
        raise UserError(f"{listed(channels)}: {why}; drop it from --vars or --levels")
    if channels:
        print(f"left out {listed(channels)}: {why}")


def common_times(reader: Reader, period: Period | None) -> np.ndarray:
    """The times that every channel has. Says which others are lost, and to which variable."""
    held = reader.held(period)
    every, counts = np.unique(np.concatenate(list(held.values())), return_counts=True)
    times = every[counts == len(held)]
    if not len(times):
        spans = {f"{c.name} {Period.spanning(t) if len(t) else 'none'}" for c, t in reader.held(None).items()}
        within = f" in {period}" if period else ""
        raise UserError(f"no time at 00, 06, 12 or 18 UTC{within} has every variable: {', '.join(sorted(spans))}")
    lacking: dict[str, list[Channel]] = defaultdict(list)
    for channel, own in held.items():
        if len(own) < len(every):
            lacking[list_times(np.setdiff1d(every, own))].append(channel)
    for text, channels in lacking.items():
        print(f"left out, for lack of {listed(channels)}: {text}")
    return times


def settle_holes(reader: Reader, times: np.ndarray, asked: bool) -> Reader:
    """A reader for the channels with NaN in all of a first block, and in frames from all over the period.

    If they were `asked` for and it is always in the same places, they keep those holes. If not, they are left out.
    """
    first = reader.blocks(times)[0]
    _, found = reader.kept[first.tobytes()] = reader.read(first)
    holed = [channel for channel, seen in zip(reader.channels, found.T, strict=True) if not seen.any()]
    for when in spread(times, PROBES):
        if holed:
            _, (found,) = Reader(list(reader.uses), holed, reader.grid).read(np.array([when]))
            holed = [channel for channel, seen in zip(holed, found, strict=True) if not seen]
    if holed and asked:
        probe, patterns = Reader(list(reader.uses), holed, reader.grid, dict.fromkeys(holed)), []
        for when in spread(times, PROBES):
            (frame,), (found,) = probe.read(np.array([when]))
            patterns += [np.isnan(frame)] if found.all() else []
        if patterns and all(np.array_equal(pattern, patterns[0]) for pattern in patterns):
            return Reader(list(reader.uses), reader.channels, reader.grid, dict(zip(holed, patterns[0], strict=True)))
    why = "it has NaN everywhere, or in changing places" if asked else "it has NaN; --vars can ask for it"
    dry = [channel for channel in holed if reader.channels.index(channel) in reader.totals]
    leave_out(dry, asked, "it is zero everywhere, or has NaN")
    leave_out([channel for channel in holed if channel not in dry], asked, why)
    if len(holed) == len(reader.channels):
        raise UserError("every variable has NaN in every frame; ask for those to keep with --vars")
    return Reader(list(reader.uses), [c for c in reader.channels if c not in holed], reader.grid) if holed else reader


def whole_frames(
    blocks: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]],
    reader: Reader,
    total: int,
    last: tuple[int, np.ndarray] | None,
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """From blocks of (times, frames, found), the frames with no NaN. `last` is the time and frame that they follow."""
    with tqdm(desc="convert", total=total, unit="frame", disable=None) as bar:
        for times, frames, found in blocks:
            bar.update(len(times))
            if not (whole := found.all(1)).all():
                culprits = [channel for channel, seen in zip(reader.channels, found.T, strict=True) if not seen.all()]
                bar.write(f"left out, for {reader.lack(culprits)} in {listed(culprits)}: {list_times(times[~whole])}")
                times, frames = times[whole], frames[whole]
            for time, frame in zip(times, frames, strict=True):
                if last and time == last[0] + STEP:
                    check_orientation(last[1], frame, reader.channels, time)
                last = time, frame
            yield times, frames
