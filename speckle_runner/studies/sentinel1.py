"""The time and the memory that a Sentinel-1 product needs, beside those of a plain GeoTIFF."""

import tempfile
from argparse import Namespace
from pathlib import Path

from speckle_runner.numerics.tiling import NETWORK_HALO, TILE_SIZE
from speckle_runner.studies.common import COMMAND
from speckle_runner.studies.safe_product import SyntheticProduct
from speckle_runner.studies.timing import (
    ResourceUsage,
    Rows,
    make_benchmark_image,
    measure_usage,
    write_scene,
)

FULL_SHAPE, QUICK_SHAPE = (17_000, 26_000), (1024, 2048)
BOX_SIDE = 512
STRIP_HEIGHT = TILE_SIZE + 2 * NETWORK_HALO
"""The height of the largest tile, with its halo."""


def time_products(options: Namespace, temp_directory: Path) -> Rows:
    """Time a box of a whole GRD, and a large scene, each beside an uncompressed plain GeoTIFF."""

    def build_row(job: str, usage: ResourceUsage, plain: ResourceUsage) -> dict[str, object]:
        times = {"Job": job, "s": usage.seconds, "Plain GeoTIFF, s": plain.seconds}
        return times | {"Ratio": usage.seconds / plain.seconds}

    height, width = shape = QUICK_SHAPE if options.quick else FULL_SHAPE
    path = write_product(temp_directory / "full", shape)
    # The window of this box is about 512² pixels, because the image is rotated relative to it.
    longitude, latitude = SyntheticProduct(shape).compute_coordinates(height / 2, width / 2)
    bbox = f"[{longitude - 0.026},{latitude - 0.0205},{longitude + 0.026},{latitude + 0.0205}]"
    plain_path = write_scene(temp_directory, BOX_SIDE)
    runs = [
        (_run_job(path, f"task.bbox={bbox}"), _run_job(plain_path, "cog=false")) for _ in range(3)
    ]
    yield build_row("A box of 512²", *map(min, zip(*runs, strict=True)))

    side = 1024 if options.quick else 6144
    usage = _run_job(write_product(temp_directory / "square", (side, side)))
    plain = _run_job(write_scene(temp_directory, side), "cog=false")
    yield build_row(f"{side}², calibrated, as a COG", usage, plain)


def measure_product_memory(options: Namespace, temp_directory: Path) -> Rows:
    """Measure a full-width strip of a GRD with two solvers, and all of it with the cheaper one.

    The two runs of `lee` show how the memory depends on the height, which no solver affects.
    """
    height, width = shape = QUICK_SHAPE if options.quick else FULL_SHAPE
    path, strip_height = write_product(temp_directory, shape), min(height // 2, STRIP_HEIGHT)
    for solver, row_count in (("learned", strip_height), ("lee", strip_height), ("lee", height)):
        usage = _run_job(path, f"solver={solver}", f"task.window=[0,0,{width},{row_count}]")
        yield {"Pixels": f"{width} × {row_count}", "Solver": solver, "MB": usage.megabytes}


def write_product(directory: Path, shape: tuple[int, int]) -> Path:
    """Write a GRD product of `shape` that repeats the benchmark image."""
    sigma0 = (0.1 + make_benchmark_image(BOX_SIDE)) ** 2
    return SyntheticProduct(shape).write(
        directory, lambda rows, columns: sigma0[rows % BOX_SIDE, columns % BOX_SIDE]
    )


def _run_job(path: Path, *overrides: str) -> ResourceUsage:
    with tempfile.TemporaryDirectory() as directory:
        return measure_usage(
            [*COMMAND, "task=sar", f"input={path}", *overrides, f"output={directory}"]
        )
