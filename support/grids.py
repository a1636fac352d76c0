"""Grids, regions and points of them, regridding, and spherical harmonics."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from support.errors import UserError

Box = Sequence[float]  # south, north, west, east; bounds included
GRID_AXES = "latitude", "longitude"
REGIONS: dict[str, Box] = {
    "global": (-90, 90, 0, 360),
    "tropics": (-20, 20, 0, 360),
    "northern-hemisphere": (20, 90, 0, 360),
    "southern-hemisphere": (-90, -20, 0, 360),
    "europe": (35, 75, -12.5, 42.5),
}
COVERED = 0.95  # of a cell, by a grid that is cut, for it to have a value


def parse_region(region: str | Sequence[str | float]) -> Box:
    words = region.split() if isinstance(region, str) else [str(word) for word in region]
    try:
        south, north, west, east = REGIONS.get(" ".join(words)) or map(float, words)
        if not (-90 <= south < north <= 90 and -360 <= min(west, east) <= max(west, east) <= 360):
            raise ValueError
    except ValueError:
        raise UserError(f"--region takes SOUTH NORTH WEST EAST in degrees, or one of {', '.join(REGIONS)}") from None
    return plain_box(south, north, west, east)


def plain_box(south: float, north: float, west: float, east: float) -> Box:
    """One way to write each box: west is from -180 to 180, and east lies beyond it."""
    width = east - west if east > west else (east - west) % 360 or 360
    west, width = (0, 360) if width >= 360 else ((west + 180) % 360 - 180, width)
    return south, north, round(west, 6), round(west + width, 6)


def scored_box(attrs: Mapping[str, str]) -> Box:
    """The box in the attributes of some scores, if there is one."""
    return plain_box(*map(float, attrs["box"].split())) if attrs.get("box") else ()


@dataclass(frozen=True, eq=False)
class Grid:
    """A latitude-longitude grid, in degrees. Both rise."""

    lat: np.ndarray
    lon: np.ndarray
    cut: bool = False  # whether it is only a part of the globe, as a forecast's may be

    @staticmethod
    def regular(columns: int, rows: int) -> "Grid":
        """WeatherBench's grids: an odd number of rows includes the poles, an even number does not."""
        edge = 90 if rows % 2 else 90 - 90 / rows
        return Grid(np.linspace(-edge, edge, rows), np.arange(columns) * 360 / columns)

    @staticmethod
    def parse(text: str) -> "Grid":
        match = re.fullmatch(r"(\d{1,5})x(\d{1,5})", text)
        if not match or not int(match[1]) >= int(match[2]) >= 2:
            raise UserError(f"--grid {text} is not LONxLAT; write 240x121 or 64x32")
        return Grid.regular(int(match[1]), int(match[2]))

    @staticmethod
    def of(lat: np.ndarray, lon: np.ndarray, source: str) -> tuple["Grid", np.ndarray, np.ndarray]:
        """The grid of a file's axes, in any order, and the rows and the columns that bring the file to it."""
        lat, lon = (np.atleast_1d(axis).astype(float) for axis in (lat, lon))
        rows = np.unique(lat.astype(np.float32), return_index=True)[1]
        lat, east = lat[rows], (lon + 1e-3) % 360 - 1e-3
        columns = np.argsort(east, kind="stable")
        columns = columns[np.diff(east[columns], prepend=-1) > 1e-3]  # 360 repeats 0
        gaps = np.diff(east[columns], prepend=east[columns[-1]] - 360)  # to the west of each
        round_globe = gaps.max() < 1.5 * gaps.min()
        columns = columns if round_globe else np.roll(columns, -gaps.argmax())
        east = np.unwrap(east[columns], period=360)
        step = 360 / len(east) if round_globe else np.ptp(east) / (len(east) - 1)
        even = max(0.0, round(east[0], 4)) + np.arange(len(east)) * step
        if min(len(lat), len(east)) < 2 or np.abs(east - even).max() > 1e-2:
            raise UserError(f"{source} is a regional crop of one row or column, or is unevenly spaced; regrid it")
        spacing = np.diff(lat)
        if spacing.max() > 1.1 * spacing.min() or np.abs(lat).max() > 90.001:
            raise UserError(f"{source} has latitudes that are neither evenly spaced nor Gaussian, from -90 to 90")
        own = lon[columns] % 360  # kept to the last bit, so that xarray aligns a forecast with them
        cut = not round_globe or 90 - min(-lat[0], lat[-1]) > 0.99 * spacing.max()
        return Grid(lat + 0.0, np.where(np.abs(own - even) < 1e-4, own, even), bool(cut)), rows, columns

    @property
    def spacing(self) -> tuple[float, float]:
        return np.ptp(self.lat) / (len(self.lat) - 1), np.ptp(self.lon) / (len(self.lon) - 1)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.lat), len(self.lon)

    def __str__(self) -> str:
        return f"{len(self.lon)}x{len(self.lat)}"

    def describe(self) -> str:
        lat, lon = self.lat, self.lon
        return f"{self} (latitude {lat[0]:g} to {lat[-1]:g}, longitude {lon[0]:g} to {lon[-1]:g})"

    def matches(self, other: "Grid") -> bool:
        pairs = (self.lat, other.lat), (self.lon, other.lon)
        return self.shape == other.shape and all(np.abs(a - b).max() < 1e-3 for a, b in pairs)

    def edges(self) -> np.ndarray:
        """The sine of latitude at the rows' edges: its differences are proportional to cell areas."""
        south, north, step = -90.0, 90.0, self.spacing[0]
        if self.cut:  # its last rows end halfway to the next, where there is room for a next
            south = self.lat[0] - step / 2 if self.lat[0] - 0.99 * step > -90 else south
            north = self.lat[-1] + step / 2 if self.lat[-1] + 0.99 * step < 90 else north
        return np.sin(np.deg2rad([south, *(self.lat[1:] + self.lat[:-1]) / 2, north]))

    def area(self) -> np.ndarray:
        """Each row's cell area, as (latitude, 1) with mean 1."""
        area = np.diff(self.edges())
        return (area / area.mean())[:, None]

    def inside(self, box: Box) -> np.ndarray:
        """Which grid points lie in a box."""
        south, north, west, east = box
        rows = (south - 1e-4 <= self.lat) & (self.lat <= north + 1e-4)
        return np.outer(rows, (self.lon - west + 1e-4) % 360 <= east - west + 2e-4)

    def covered_by(self, other: "Grid") -> np.ndarray:
        """Which grid points get a value from another grid."""
        return np.outer(*(share.sum(1) > COVERED for share in overlaps(other, self))) | other.matches(self)

    def around(self, north: np.ndarray, east: np.ndarray) -> list[np.ndarray]:
        """For bilinear interpolation: the two rows around some places, their weights, and the same for the columns."""
        south, top, west, end = self.bounds(to_poles=True)
        beyond = (east - self.lon[0] + 1e-4) % 360 - 1e-4  # degrees east of the first column
        if (outside := (north < south - 1e-4) | (north > top + 1e-4) | (beyond > end - west + 1e-3)).any():
            place, box = f"{north[outside][0]:g},{east[outside][0]:g}", f"{south:g} to {top:g} N, {west:g} to {end:g} E"
            raise UserError(f"{place} is outside the forecast, which covers {box}")
        row = np.interp(north, self.lat, np.arange(len(self.lat)))
        column = (beyond / self.spacing[1]).clip(0, len(self.lon) - (end - west < 360))
        found = []
        for (share, first), size in zip(map(np.modf, (row, column)), self.shape, strict=True):
            found += [np.add.outer([0, 1], first.astype(int)) % size, np.array([1 - share, share])]
        return found

    def bounds(self, to_poles: bool = False) -> Box:
        """The box that its points span. `to_poles` takes in a pole that would be its next row."""
        reach = 1.01 * self.spacing[0] * to_poles if self.cut else 180
        south = -90 if self.lat[0] - reach < -90 else self.lat[0].round(4).item()
        north = 90 if self.lat[-1] + reach > 90 else self.lat[-1].round(4).item()
        round_globe = len(self.lon) * self.spacing[1] > 359.9
        return plain_box(south, north, *(0, 360) if round_globe else self.lon[[0, -1]].round(4).tolist())

    def part(self, box: Box) -> tuple["Grid", np.ndarray, np.ndarray]:
        """The grid of the points in a box, and its rows and columns in this one."""
        inside = self.inside(box)
        rows, columns = np.flatnonzero(inside.any(1)), np.flatnonzero(inside.any(0))
        if min(len(rows), len(columns)) < 2:
            raise UserError(f"--region holds under two rows or columns of the {self} grid; choose a larger one")
        part, _, order = Grid.of(self.lat[rows], self.lon[columns], "--region")
        lon = self.lon[columns[order]]
        return Grid(part.lat, lon - 360 * (lon > lon[-1]), part.cut), rows, columns[order]  # -30 to 30, over Greenwich


def overlaps(source: Grid, target: Grid) -> list[np.ndarray]:
    """The share of each new row that lies in each old one, and the same for the columns."""

    def shared(old: np.ndarray, new: np.ndarray) -> np.ndarray:  # from the cells' edges
        overlap = np.minimum(new[1:, None], old[1:]) - np.maximum(new[:-1, None], old[:-1])
        return np.where(overlap > 1e-3 * np.diff(old), overlap, 0) / np.diff(new)[:, None]  # less is rounding

    old, new = (g.lon[0] + (np.arange(len(g.lon) + 1) - 0.5) * g.spacing[1] for g in (source, target))
    return [shared(source.edges(), target.edges()), np.sum([shared(old + lap, new) for lap in (-360, 0, 360)], 0)]


@lru_cache(8)
def regridder(source: Grid, target: Grid) -> Callable[[np.ndarray], np.ndarray]:
    """Conservative regridding: a new cell is the mean of the old ones, weighted by the area that they share.

    Cells that a cut grid does not cover are NaN.
    """
    if source.matches(target):
        return lambda values: values
    rows, columns = (x / np.where(x.sum(1) > COVERED, x.sum(1), np.nan)[:, None] for x in overlaps(source, target))

    def regrid(values: np.ndarray) -> np.ndarray:
        if np.isfinite(values).all():
            return (rows @ values @ columns.T).astype(np.float32)
        share = rows @ ~np.isnan(values) @ columns.T  # a cell that is mostly holes is one
        return (rows @ np.nan_to_num(values) @ columns.T / np.where(share > 0.499, share, np.nan)).astype(np.float32)

    return regrid


def legendre(degree: int, mu: np.ndarray) -> np.ndarray:
    """Associated Legendre functions as [order m, degree n, point], with mean square 1 over -1..1."""
    p = np.zeros((degree + 1, degree + 1, len(mu)))
    for m in range(degree + 1):
        p[m, m] = np.sqrt((1 + 0.5 / m) * (1 - mu**2)) * p[m - 1, m - 1] if m else 1
        for n in range(m + 1, degree + 1):
            here, below = (math.sqrt((k * k - m * m) / (4 * k * k - 1)) for k in (n, n - 1))
            p[m, n] = (mu * p[m, n - 1] - below * p[m, n - 2]) / here
    return p


def harmonics(lat: np.ndarray, lon: np.ndarray, degree: int = 20) -> np.ndarray:
    """The real, orthonormal spherical harmonics, as (latitude, longitude, (degree + 1)^2)."""
    p, angle = legendre(degree, np.sin(np.deg2rad(lat))) / math.sqrt(4 * math.pi), np.deg2rad(lon)
    waves = {0: np.ones_like(angle)}
    for m in range(1, degree + 1):
        waves[m], waves[-m] = math.sqrt(2) * np.cos(m * angle), math.sqrt(2) * np.sin(m * angle)
    return np.stack([np.outer(p[abs(m), n], waves[m]) for n in range(degree + 1) for m in range(-n, n + 1)], -1)


def weights_in(grid: Grid, box: Box) -> np.ndarray:
    """Area weights, (latitude, longitude), that have mean 1 and are 0 outside a box."""
    if not (inside := grid.inside(box)).any():
        raise UserError(f"--region holds no point of the {grid} grid; choose a larger one")
    return inside * grid.area() / (inside * grid.area()).mean()


def regions_within(grid: Grid, covered: np.ndarray, asked: Box) -> dict[str, Box]:
    """The named regions that some forecasts cover, poles aside; and the box asked for, or else the one they hold."""
    missed = ~covered & (np.abs(grid.lat) < 89.99)[:, None]
    regions = {name: box for name, box in REGIONS.items() if not (grid.inside(box) & missed).any()}
    held: Box = ()
    if "global" not in regions:
        if min(covered.any(0).sum(), covered.any(1).sum()) < 2:
            raise UserError(f"these forecasts share too few points of the {grid} grid; score them one at a time")
        held = Grid.of(grid.lat[covered.any(1)], grid.lon[covered.any(0)], "what the forecasts share")[0].bounds()
    if asked and (weights_in(grid, asked) * missed).any():
        raise UserError(f"the forecasts hold only --region {' '.join(f'{x:g}' for x in held)}; choose that, or less")
    box = {"box": asked or held} if asked or held else {}
    return box | regions if held else regions | box  # the widest first
