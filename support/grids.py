"""Global grids, regions of them, and spherical harmonics."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from support.errors import UserError

Box = Sequence[float]  # south, north, west, east; bounds included
REGIONS: dict[str, Box] = {
    "global": (-90, 90, 0, 360),
    "tropics": (-20, 20, 0, 360),
    "northern-hemisphere": (20, 90, 0, 360),
    "southern-hemisphere": (-90, -20, 0, 360),
    "europe": (35, 75, -12.5, 42.5),
}


def parse_region(words: Sequence[str]) -> Box:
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
    """A global latitude-longitude grid, in degrees."""

    lat: np.ndarray
    lon: np.ndarray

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
        return np.sin(np.deg2rad([-90, *(self.lat[1:] + self.lat[:-1]) / 2, 90]))

    def area(self) -> np.ndarray:
        """Each row's cell area, as (latitude, 1) with mean 1."""
        area = np.diff(self.edges())
        return (area / area.mean())[:, None]

    def inside(self, box: Box) -> np.ndarray:
        """Which grid points lie in a box."""
        south, north, west, east = box
        rows = (south - 1e-4 <= self.lat) & (self.lat <= north + 1e-4)
        return np.outer(rows, (self.lon - west + 1e-4) % 360 <= east - west + 2e-4)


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
