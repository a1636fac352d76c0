"""Weather from the web: WeatherBench 2's ERA5."""

from formats.fields import Field, Unusable, attempt
from formats.files import decoded, open_zarr
from support.grids import Grid

BUCKET = "https://storage.googleapis.com/weatherbench2/datasets/era5"
WEATHERBENCH = {
    "240x121": "1959-2023_01_10-6h-240x121_equiangular_with_poles_conservative.zarr",
    "64x32": "1959-2023_01_10-6h-64x32_equiangular_conservative.zarr",
}


def weatherbench2(grid: Grid | None, mirror: str | None) -> list[Field | Unusable]:
    """The fields of the store on this grid, or else of the one at 240x121. Chunks are fetched as they are read."""
    url = f"{(mirror or BUCKET).rstrip('/')}/{WEATHERBENCH.get(str(grid), WEATHERBENCH['240x121'])}"
    return attempt(url, lambda: decoded(open_zarr(url), url))
