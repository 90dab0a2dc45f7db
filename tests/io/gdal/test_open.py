import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import numpy as np
import pytest
import rasterio.shutil
import tifffile
from PIL import Image

import speckle_runner as sr
from speckle_runner.errors import FileFormatError
from speckle_runner.io.open import list_dependent_files
from tests.support.scenes import add_speckle, apply_lee, read_all_bands, write_raster


def format_vrt(source, band_attributes=""):
    element = f'<SourceFilename relativeToVRT="1">{source}</SourceFilename>'
    element = element if band_attributes else f"<SimpleSource>{element}</SimpleSource>"
    return (
        '<VRTDataset rasterXSize="96" rasterYSize="64">'
        f'<VRTRasterBand dataType="Float32" band="1" {band_attributes}>{element}'
        "</VRTRasterBand></VRTDataset>"
    )


@pytest.mark.parametrize("name", ["s.img", "pages.tif", "s.tif", "raw.vrt", "envi.vrt", "s.jpg"])
def test_truncated_raster_is_rejected(rng, name):
    intensity = add_speckle(rng)
    write_raster("s.img", intensity, driver="ENVI")
    write_raster("s.tif", intensity)
    tifffile.imwrite("pages.tif", np.stack([intensity] * 5), photometric="minisblack")
    Image.fromarray((200 * intensity).astype("u1")).save("s.jpg")
    Path("s.jgw").write_text("10\n0\n0\n-10\n5\n5\n")
    Path("raw.vrt").write_text(format_vrt("s.img", 'subClass="VRTRawRasterBand"'))
    Path("envi.vrt").write_text(format_vrt("s.img"))
    read_all_bands(name)
    truncated_path = Path("s.img" if name.endswith(".vrt") else name)
    truncated_path.write_bytes(truncated_path.read_bytes()[:-300])
    with pytest.raises(FileFormatError, match="cannot be read"):
        read_all_bands(name)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve the test's directory on the loopback interface, and record the requested paths."""
    requests = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{http_server.server_port}", requests
        http_server.shutdown()


def test_external_references_are_rejected(rng, server):
    (url, requests), intensity = server, add_speckle(rng)
    write_raster("other.tif", intensity)
    write_raster("masked.tif", intensity)
    Path("sub").mkdir()
    files = {
        "a.tif": format_vrt("other.tif"),
        "a.img": format_vrt("other.tif"),
        "a.unknown": format_vrt("other.tif"),
        "curl.vrt": format_vrt(f"/vsicurl/{url}/other.tif"),
        "http.vrt": format_vrt(f"{url}/other.tif"),
        "nested.vrt": format_vrt("http.vrt"),
        "disguised.vrt": format_vrt("a.tif"),
        "cycle.vrt": format_vrt("cycle.vrt"),
        "sub/raw.vrt": format_vrt("../other.tif", 'subClass="VRTRawRasterBand"'),
        "masked.tif.msk": format_vrt(f"{url}/other.tif"),
    }
    for name, text in files.items():
        Path(name).write_text(text)
    for name in files:
        list_dependent_files(Path(name.removesuffix(".msk")))
        with pytest.raises(sr.InputError):
            read_all_bands(name.removesuffix(".msk"))
    assert not requests


def test_input_url_is_read(rng, server, run_cli):
    write_raster("s.tif", intensity := add_speckle(rng))
    result = run_cli(f"task=sar solver=lee task.domain=intensity input={server[0]}/s.tif")
    np.testing.assert_allclose(
        read_all_bands(result.output_directory / "arrays" / "s.tif"),
        [apply_lee(intensity)],
        rtol=1e-5,
    )
    assert f"input: {server[0]}/s.tif" in (result.output_directory / "config.yaml").read_text()


def test_vrt_reads_local_and_zipped_sources(rng):
    write_raster("s.tif", intensity := add_speckle(rng))
    with zipfile.ZipFile("s.zip", "w") as archive:
        archive.write("s.tif")
    Path("inner.vrt").write_text(format_vrt(f"/vsizip/{Path.cwd()}/s.zip/s.tif"))
    Path("outer.vrt").write_text(format_vrt("inner.vrt"))
    np.testing.assert_array_equal(read_all_bands("outer.vrt"), [intensity])
    assert [p.name for p in list_dependent_files(Path("outer.vrt"))] == [
        "outer.vrt",
        "inner.vrt",
        "s.zip",
    ]


def test_nitf_with_several_image_segments_is_rejected(rng):
    write_raster("s.tif", add_speckle(rng))
    rasterio.shutil.copy("s.tif", "s.ntf", driver="NITF", NUMI=2)
    rasterio.shutil.copy("s.tif", "s.ntf", driver="NITF", APPEND_SUBDATASET="YES")
    with pytest.raises(FileFormatError, match="has 2 images"):
        read_all_bands("s.ntf")
