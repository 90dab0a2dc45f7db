import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from speckle_runner.errors import InputError
from speckle_runner.io.arrays.images import read_image
from tests.support.scenes import read_all_bands, write_raster

SMALL_RUN = "task.block=8 task.L=8 solver=average"


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        *((mode, "p.png") for mode in ("L", "LA", "RGB", "RGBA", "P")),
        *((mode, "p.TIF") for mode in ("L", "RGB", "P", "CMYK")),
        ("RGB", "p.bmp"),
        ("RGB", "p.JPG"),
    ],
)
def test_image_modes_give_the_same_values(image, mode, name):
    options = {"quality": 100} if "JPG" in name else {}
    Image.fromarray(np.rint(255 * image).astype(np.uint8)).convert(mode).save(name, **options)
    np.testing.assert_allclose(read_image(Path(name)), image, atol=0.01 * ("JPG" in name) + 1e-9)


@pytest.mark.parametrize("name", ["16_bit.png", "16_bit.tif"])
def test_16_bit_image_is_scaled_by_dtype_range(rng, name):
    levels = rng.integers(0, 65536, (9, 7), dtype=np.uint16)
    Image.fromarray(levels).save(name)
    np.testing.assert_array_equal(read_image(Path(name)), levels / 65535)


@pytest.mark.parametrize("name", ["rotated.png", "rotated.tif"])
def test_exif_rotation_is_applied(image, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    expected = image[:40]
    Image.fromarray(np.rint(255 * np.rot90(expected)).astype(np.uint8)).save(name, exif=exif)
    np.testing.assert_allclose(read_image(Path(name)), expected)


def test_directory_input_handles_other_files_duplicate_stems_and_corrupt_images(
    run_cli, image, save_png
):
    for name in ("a.png", "a.BMP", "b.png"):
        save_png(f"images/{name}", image)
    for name in ("Thumbs.db", ".DS_Store", "._b.png", "b.png.aux.xml", "empty.png"):
        Path("images", name).touch()
    Path("images/truncated.png").write_bytes(Path("images/b.png").read_bytes()[:500])
    result = run_cli(f"{SMALL_RUN} images=images")
    statuses = dict(zip(result.metrics.image, result.metrics.status, strict=True))
    assert statuses == {
        "a.BMP": "ok",
        "a.png": "ok",
        "b": "ok",
        "truncated": "failed",
        "empty": "failed",
    }
    assert result.exit_code == 1
    assert "truncated.png: cannot be read" in result.stderr


def test_oversized_png_header_is_rejected(image_path):
    content = Path(image_path).read_bytes()
    header = b"IHDR" + struct.pack(">II", 10**6, 10**6) + content[24:29]
    Path("huge.png").write_bytes(
        content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]
    )
    with pytest.raises(InputError, match="exceeds limit"):
        read_image(Path("huge.png"))


@pytest.mark.parametrize(
    "task",
    ["ormm task.block=8", "sar", "sar solver=bcd_log", "inpainting", "deblur", "deblur solver=bcd"],
)
@pytest.mark.parametrize("shape", [(1, 40), (7, 9), (1, 1)])
def test_small_images_keep_their_shape(run_cli, image, save_png, task, shape):
    save_png("small.png", image[: shape[0], : shape[1]])
    result = run_cli(f"task={task} images=small.png" + " task.keep=1" * (task == "inpainting"))
    assert result.exit_code == 0, result.stderr
    assert result.load_array("small").shape == shape


@pytest.mark.parametrize("channel_count", [1, 3])
def test_transparent_value_of_a_16_bit_png_is_nodata(rng, channel_count):
    channels = rng.integers(1, 60_000, (channel_count, 8, 8), "u2")
    channels[:, :2] = 65_535
    write_raster("s.png", *channels, driver="PNG", georeferencing={}, nodata=65_535)
    expected = np.where(channels == 65_535, np.nan, channels)
    np.testing.assert_array_equal(read_all_bands("s.png")[:channel_count], expected)
