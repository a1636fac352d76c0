"""The toy planet: synthetic data for the demo, so that nanoOtter runs with nothing to download.

One layer of air on a rotating sphere obeys the barotropic vorticity equation. It is pushed towards
two unstable jets and a fixed pattern of eddies, flows over mountains, and carries a tracer that the
sun heats by day. The forcing has no noise: the flow is chaotic by itself, so the date says little
about it. It is solved with spherical harmonics to degree 21 and fourth-order Runge-Kutta steps.

Its variables are named synthetic_* and its dates begin in 2101, so that nothing made from it can
pass for weather.
"""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from tqdm import tqdm

from data import append, create_store
from support.files import in_turn, is_writable, locked, scratch
from support.grids import Grid, legendre
from support.periods import STEP, hours
from support.variables import Channel

CACHE = Path("datasets/toy")
DEGREE, ROWS, COLUMNS = 21, 32, 64  # the grid is fine enough for products to have no aliasing
RADIUS, DAY = 6.371e6, 86400.0  # the simulation's units of length and time, in m and s
SPIN = 2 * np.pi
SUBSTEPS, SPIN_UP, FRAMES = 5, 160, 1600
CHANNELS = [
    Channel("synthetic_vorticity", None, "s-1"),
    Channel("synthetic_u_wind", None, "m s-1"),
    Channel("synthetic_v_wind", None, "m s-1"),
    Channel("synthetic_temperature", None, "K"),
]


class Planet:
    """A state is the harmonic coefficients of vorticity and temperature, as (2, order m, degree n)."""

    def __init__(self, seed: int, seasons: bool = False) -> None:
        self.seasons = seasons
        mu, weights = np.polynomial.legendre.leggauss(ROWS)
        self.grid = Grid(np.rad2deg(np.arcsin(mu)), np.arange(COLUMNS) * 360 / COLUMNS)
        self.mu, self.cos, self.lon = mu[:, None], np.sqrt(1 - mu**2)[:, None], np.deg2rad(self.grid.lon)
        m, n = np.indices((DEGREE + 1, DEGREE + 2))
        p = legendre(DEGREE + 1, mu)[:-1]
        e = np.sqrt((n**2 - m**2).clip(0) / np.abs(4 * n**2 - 1))
        north = ((n + 1) * e)[..., None] * np.roll(p, 1, 1) - (n * np.roll(e, -1, 1))[..., None] * np.roll(p, -1, 1)
        m, n, self.p = m[:, :-1], n[:, :-1], p[:, :-1].astype(complex)
        self.slopes = np.concatenate([1j * m[..., None] * self.p, north[:, :-1]], -1) / np.tile(self.cos[:, 0], 2)
        self.quadrature = (self.p * weights / 2).transpose(0, 2, 1).copy()
        self.inverse_laplacian = np.where(n > 0, -1 / (n * (n + 1)).clip(1), 0)
        self.diffusion = 2.0 * (n * (n + 1) / (DEGREE * (DEGREE + 1))) ** 3

        rng = np.random.default_rng(seed)

        def pattern(lowest: int, highest: int) -> np.ndarray:
            noise = self.analyse(rng.normal(size=(1, ROWS, COLUMNS))) * (lowest <= n) * (n <= highest)
            return noise / self.synthesise(noise, self.p).std()

        self.height = 1000 * np.logaddexp(0, 2 * self.synthesise(pattern(2, 6), self.p)[0] - 1) / 2  # m
        self.background = self.analyse(2 * SPIN * self.mu * (1 + self.height[None] / 1e4))[0]  # planet and mountains
        from_jet = (np.abs(np.arcsin(self.mu)) - 0.75) / 0.2
        jets = np.sign(self.mu) * 7 * from_jet * np.exp(-(from_jet**2)) * np.ones((1, 1, COLUMNS))
        self.pushed_to = (self.analyse(jets) * (n > 0) + 15 * pattern(6, 9))[0]
        self.summer_jets = -self.analyse(jets * np.sign(self.mu))[0] * (n > 0) / 2  # the north's slows by half
        self.state = np.concatenate([pattern(3, 12), self.analyse(self.sunlit(0.0)[None])])

    def analyse(self, maps: np.ndarray) -> np.ndarray:
        waves = np.fft.rfft(maps, norm="forward")[..., : DEGREE + 1]
        return (waves.transpose(2, 0, 1) @ self.quadrature).transpose(1, 0, 2)

    def synthesise(self, coefficients: np.ndarray, basis: np.ndarray) -> np.ndarray:
        return np.fft.irfft((coefficients.transpose(1, 0, 2) @ basis).transpose(1, 2, 0), COLUMNS, norm="forward")

    def gradient(self, coefficients: np.ndarray) -> list[np.ndarray]:
        """The eastward and the northward derivative, as maps."""
        return np.split(self.synthesise(coefficients, self.slopes), 2, axis=1)

    def summer(self, day: float) -> float:
        """From -1 in January to 1 in July. The demo's planet has no seasons."""
        return -np.cos(2 * np.pi * (day - SPIN_UP * STEP / 24) / 365.25) if self.seasons else 0.0

    def sunlit(self, day: float) -> np.ndarray:
        """The temperature that the air tends to: warm in the tropics, and where the sun is up."""
        mean = 250 + 30 * self.cos**2 + 30 * self.mu * self.summer(day)
        return mean + 60 * self.cos * np.maximum(0, -np.cos(self.lon + SPIN * day))

    def tendency(self, state: np.ndarray, day: float) -> np.ndarray:
        vorticity, temperature = state
        stream = vorticity * self.inverse_laplacian
        east, north = self.gradient(np.stack([stream, vorticity + self.background, temperature]))
        carried = north[0] * east[1:] - east[0] * north[1:]  # minus the wind times each gradient
        carried[1] += self.sunlit(day) / 8
        relaxed = np.stack([(self.pushed_to + self.summer(day) * self.summer_jets - vorticity) / 20, -temperature / 8])
        return self.analyse(carried) + relaxed - self.diffusion * state

    def frames(self, count: int) -> Iterator[np.ndarray]:
        """Advance 6 hours at a time from midnight, yielding the CHANNELS before each advance."""
        dt = STEP / 24 / SUBSTEPS
        for frame in range(count):
            vorticity, temperature = self.synthesise(self.state, self.p)
            (east,), (north,) = self.gradient(self.state[:1] * self.inverse_laplacian)
            yield np.array([vorticity / DAY, -north * RADIUS / DAY, east * RADIUS / DAY, temperature], np.float32)
            for day in dt * (frame * SUBSTEPS + np.arange(SUBSTEPS)):
                a = self.tendency(self.state, day)
                b = self.tendency(self.state + dt / 2 * a, day + dt / 2)
                c = self.tendency(self.state + dt / 2 * b, day + dt / 2)
                d = self.tendency(self.state + dt * c, day + dt)
                self.state = self.state + dt / 6 * (a + 2 * b + 2 * c + d)


def make(path: Path, seed: int = 0, seasons: bool = False) -> None:
    """With `seasons`, the planet has two years: one to learn them, and one to test."""
    count = 2 * 365 * 24 // STEP if seasons else FRAMES
    planet, total = Planet(seed, seasons), SPIN_UP + count
    maps = np.stack(list(tqdm(planet.frames(total), "toy planet", total, unit="frame", disable=None))[SPIN_UP:])
    with locked(path):
        create_store(path, planet.grid, CHANNELS, {Channel("synthetic_height", None, "m"): planet.height}, True)
        append(path, [(hours("2101") + STEP * np.arange(count), maps)])


def cached(run: Path) -> str:
    """The path of the demo's store, which is made on first use: in the run's folder, if ours is read-only."""
    path = CACHE if CACHE.exists() or is_writable(CACHE) else run / CACHE.name
    if not path.exists():
        with in_turn(path.parent), scratch(path.parent) as folder:
            if not path.exists():  # another process may have made it meanwhile
                make(folder / path.name)
                (folder / path.name).rename(path)
    return str(path)
