"""The files of a forecast: their names, whether they are there already, and whether they may be replaced."""

import argparse
import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from formats.files import SUFFIXES
from formats.forecasts import origin
from formats.grib import MOST_MEMBERS, PARAMETERS
from formats.places import Places
from support.errors import UserError, listed, needs_extra
from support.files import check_disk
from support.grids import Box
from support.periods import dates
from support.record import read_checkpoint
from support.variables import Channel

START = r"\{start(?::([^{}]*%[^{}]+))?\}"  # in a name; it may have a pattern for strftime


def kind_of(out: Path) -> str:
    return SUFFIXES[out.suffix.lower()]


def has_start(out: Path) -> bool:
    return bool(re.search(START, str(out)))


def named(out: Path, start: int) -> Path:
    return Path(re.sub(START, lambda match: dates(start).item().strftime(match[1] or "%Y-%m-%dT%H"), str(out)))


class Outputs:
    """What forecast.py's flags ask for. Each file keeps its `request`, so that a later command can compare its own."""

    def __init__(self, args: argparse.Namespace, places: Places, box: Box) -> None:
        for out in args.out:
            if out.suffix.lower() not in SUFFIXES:
                raise UserError(f"--out {out} does not name a format; end it in .nc, .grib2 or .csv")
            if re.search("[{}]", re.sub(START, "", str(out))):
                raise UserError(f"--out {out} has braces that are not {{start}} or such as {{start:%Y%m%d%H}}")
        if args.out and bool(places) != any(kind_of(out) == "csv" for out in args.out):
            raise UserError("--at and an --out that ends in .csv go together; give both, or neither")
        if args.event and {*map(kind_of, args.out)} == {"grib"}:
            raise UserError("--event's probabilities are not written to GRIB; add an --out that ends in .nc")
        self.args, self.places, self.box = args, places, box
        default = Path("forecasts", "{start}.csv" if places else "{start}.nc")
        self.outs = sorted(args.out, key=has_start) or [default]  # those that say that it is done are written last
        self.dated = [out for out in args.out if has_start(out)]

    @cached_property
    def checkpoint(self) -> str:
        """The model's identity, for which none of its weights is read."""
        return read_checkpoint(self.args.checkpoint, verify=False)["identity"]

    def options(self, out: Path) -> str:
        """A digest of the flags that shape a file, but for its start and its length."""
        args, where = self.args, sorted(self.places.items()) if kind_of(out) == "csv" else self.box
        flags = args.members, args.seed, sorted(args.vars or ()), sorted(args.levels or ()), args.inputs == ["ecmwf"]
        return hashlib.sha256(repr((flags, where, *sorted(args.event))).encode()).hexdigest()[:8]

    def answers(self, said: dict[str, str], out: Path, start: int) -> bool:
        """Whether a file's `origin` is this model's forecast from this start, as it is asked for or longer."""
        request = re.fullmatch(rf"{dates(start)} (\d+)h {self.options(out)}", said.get("request", ""))
        return bool(request and int(request[1]) >= self.args.lead_hours and said["checkpoint"] == self.checkpoint)

    def are_there(self, start: int) -> bool:
        """Whether some of the names have {start}, and nothing is new under any of those."""
        files = {out: named(out, start) for out in self.dated}
        there = (file.is_file() and self.answers(origin(file) or {}, out, start) for out, file in files.items())
        return bool(files) and all(there)

    def requests(self, start: int) -> dict[Path, str]:
        """The files to write, each with its request. A name with {start} never loses another model's or start's."""
        files = {}
        for out in self.outs:
            file, said = named(out, start), dict[str, str]()
            if file.exists():
                if not self.args.out or (found := origin(file)) is None:
                    raise UserError(f"{file} exists already; give an --out that is new, or is an earlier forecast")
                said = found if has_start(out) else {}  # under a fixed name, any forecast may be replaced
            if "checkpoint" in said and said["checkpoint"] != self.checkpoint:
                raise UserError(f"{file} is another model's forecast; give each model its own --out, or move it")
            if (other := said.get("request", "")[:13]) not in ("", str(dates(start))):
                raise UserError(f"{file} is the forecast from {other}; put the whole date and %H in its --out")
            if not self.answers(said, out, start):
                files[file] = f"{dates(start)} {self.args.lead_hours}h {self.options(out)}"
        return files

    def check_room(self, channels: Sequence[Channel], points: int, members: int) -> None:
        """Refuse files that cannot hold this forecast, or that the disk cannot."""
        kinds = [kind_of(out) for out in self.outs]
        if "grib" in kinds:
            with needs_extra("grib"):
                import eccodes  # noqa: F401
            if members > MOST_MEMBERS:
                advice = "ask for fewer --members, or write netCDF"
                raise UserError(f"GRIB numbers at most {MOST_MEMBERS} members; {advice}")
            lacking = list(dict.fromkeys(channel.name for channel in channels if channel.name not in PARAMETERS))
            if len(lacking) == len({channel.name for channel in channels}):
                raise UserError(f"GRIB has no standard parameter for {listed(lacking)}; write netCDF")
            if lacking:
                print(f"left out, as GRIB has no standard parameter for them: {listed(lacking)}")
        map_bytes = dict(netcdf=4 * members * points, grib=members * (2 * points + 200), csv=400 * len(self.places))
        size = self.args.steps * len(channels) * sum(map_bytes[kind] for kind in kinds)
        for out in self.outs:
            check_disk("the forecast", size, out, "ask for fewer leads or members")
