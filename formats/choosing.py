"""Which of the files' fields to use: by --vars and --levels, by default, or for a store or a model that exists."""

from collections.abc import Sequence

from formats.fields import Field, Unusable
from formats.names import ALIAS_OF
from support.errors import UserError, listed
from support.variables import OTTER_STATICS, VARIABLES, Channel, is_named, named_channels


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


def keep_names(fields: Sequence[Field], channels: Sequence[Channel]) -> None:
    """Where a store or a model has a variable under its name in the files, leave it that name and its units."""
    own = {(channel.name, channel.level) for channel in channels if channel.name not in VARIABLES}
    for field in fields:
        if any((field.key, level) in own for level in field.levels):
            field.name = field.key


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
