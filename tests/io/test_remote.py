import json
import re
import threading
from base64 import b64encode
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile

from speckle_runner.io.urls import redact_urls

pytestmark = pytest.mark.usefixtures("disable_charts")

OPTIONS = "task.domain=intensity task.L=4"
CREDENTIALS, SIGNATURE = "reader:secret-password", "sig=secret//signature"


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve byte ranges of `tmp_path`. The first `failures[name]` requests for a file get 503."""
    state = SimpleNamespace(failures=Counter(), byte_count=0, is_private=False)
    authorization = f"Basic {b64encode(CREDENTIALS.encode()).decode()}"

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            location, _, query = self.path.partition("?")
            name = location.rpartition("/")[2]
            status, content, headers = 200, b"", {}
            if state.is_private and (self.headers["Authorization"], query) != (
                authorization,
                SIGNATURE,
            ):
                status, headers = 401, {"WWW-Authenticate": "Basic"}
            elif state.failures[name] > 0:
                status, state.failures[name] = 503, state.failures[name] - 1
            elif not (tmp_path / name).exists():
                status = 404
            else:
                content = (tmp_path / name).read_bytes()
                if span := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", "")):
                    start, end = int(span[1]), min(int(span[2]), len(content) - 1)
                    headers = {"Content-Range": f"bytes {start}-{end}/{len(content)}"}
                    status, content = 206, content[start : end + 1]
            self.send_response(status)
            for key, value in {**headers, "Content-Length": len(content)}.items():
                self.send_header(key, value)
            self.end_headers()
            if self.command == "GET":
                state.byte_count += len(content)
                self.wfile.write(content)

        def do_HEAD(self):
            self.do_GET()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("speckle_runner.io.gdal.remote.RETRY_DELAY_SECONDS", 0.01)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http_server:
        threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()
        # GDAL caches by URL, and a later server may get the same port.
        state.url = f"http://127.0.0.1:{http_server.server_port}/{tmp_path.name}"
        yield state
        http_server.shutdown()


def write_scenes(rng, *names, side=48):
    for name in names:
        tifffile.imwrite(name, rng.gamma(4, 0.25, (side, side)).astype("f4"), tile=(128, 128))


def write_collection(query=""):
    items = [
        {
            "type": "Feature",
            "id": name,
            "properties": {"datetime": f"2024-01-{day}T05:00:00Z"},
            "assets": {
                "vv": {"href": f"{name}.tif{query}", "type": "image/tiff; application=geotiff"},
                "mask": {"href": "mask.tif", "roles": ["data"]},
                "thumbnail": {"href": "preview.png", "roles": ["thumbnail"]},
            },
        }
        for name, day in zip("abc", (25, 13, 19), strict=True)
    ]
    Path("items.json").write_text(json.dumps({"type": "FeatureCollection", "features": items}))


def test_remote_geotiff_is_read_by_window(rng, server, run_cli):
    write_scenes(rng, "a.tif", side=1024)
    command = f"task=sar solver=lee {OPTIONS} task.window=[300,300,48,48]"
    remote, local = (run_cli(command, f"input={name}") for name in (f"{server.url}/a.tif", "a.tif"))
    np.testing.assert_array_equal(
        *(tifffile.imread(result.output_directory / "arrays/a.tif") for result in (remote, local))
    )
    assert server.byte_count < Path("a.tif").stat().st_size / 10


def test_failed_request_is_retried_and_then_fails_its_input_alone(rng, server, run_cli):
    write_scenes(rng, "a.tif", "b.tif", "c d.tif")
    server.failures.update({"a.tif": 2, "b.tif": 99})
    inputs = f"input=[{server.url}/a.tif, {server.url}/b.tif, c d.tif]"
    result = run_cli(f"task=sar solver=lee {OPTIONS}", inputs)
    assert dict(zip(result.metrics.image, result.metrics.status, strict=True)) == {
        "a": "ok",
        "b": "failed",
        "c d": "ok",
    }
    assert "503" in result.stderr


def test_series_mixes_local_and_remote_files(rng, server, run_cli):
    write_scenes(rng, "a.tif", "b.tif", "c.tif", side=160)
    result = run_cli(f"task=series solver=quegan {OPTIONS} input=[a.tif,{server.url}/b.tif,c.tif]")
    assert list(result.metrics.image) == ["a", "b", "c"]
    assert set(result.metrics.status) == {"ok"}


@pytest.mark.parametrize("task", ["task=sar solver=lee", "task=series solver=quegan"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_stac_collection_lists_its_backscatter_in_order_of_time(
    rng, server, run_cli, task, is_remote
):
    write_scenes(rng, "a.tif", "b.tif", "c.tif")
    write_collection()
    result = run_cli(f"{task} {OPTIONS} input={f'{server.url}/' * is_remote}items.json")
    assert list(result.metrics.image) == ["b_vv", "c_vv", "a_vv"]
    assert set(result.metrics.status) == {"ok"}


@pytest.mark.parametrize(
    ("command", "pattern", "exit_code"),
    [
        ("task=sar solver=lee", "{0}/a.tif?{1}", 0),
        ("task=sar solver=lee", "[{0}/a.tif?{1},{0}/absent.tif?{1},{0}/items.json.tif?{1}]", 1),
        ("task=sar solver=lee -m", "{0}/a.tif?{1},{0}/absent.tif?{1}", 1),
        ("task=sar solver=lee hydra/launcher=submitit_local", "{0}/a.tif?{1}", 0),
        ("task=series solver=quegan", "{0}/items.json?{1}", 0),
        ("task=series solver=quegan", "{0}/absent.json?{1}", 2),
    ],
)
def test_credentials_are_used_but_not_recorded(rng, server, run_cli, command, pattern, exit_code):
    write_scenes(rng, "a.tif", "b.tif", "c.tif")
    write_collection(f"?{SIGNATURE}")
    Path("items.json.tif").write_text("not a TIFF")
    server.is_private = True
    url = server.url.replace("//", f"//{CREDENTIALS}@")
    result = run_cli(
        f"{command} {OPTIONS} hydra.verbose=true", f"input={pattern.format(url, SIGNATURE)}"
    )
    assert result.exit_code == exit_code, result.stderr
    assert "secret" not in result.stdout + result.stderr
    for path in result.output_directory.rglob("*"):
        assert "secret" not in path.name
        assert path.is_dir() or b"secret" not in path.read_bytes(), path


@pytest.mark.parametrize("flag", ["--cfg job", "--cfg all", "--info config"])
def test_printed_config_omits_credentials(run_cli, flag):
    result = run_cli(
        f"{flag} task=sar", f"input=https://{CREDENTIALS}@host.invalid/a.tif?{SIGNATURE}"
    )
    assert "https://host.invalid/a.tif" in result.stdout
    assert "secret" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("s3://key:se/cr?et@bucket/a.tif", "s3://bucket/a.tif"),
        ("https://me@site:p@ss@host:8080/a@2x.tif?s=1", "https://host:8080/a@2x.tif"),
        ("https://host:8080/a@2x.tif", "https://host:8080/a@2x.tif"),
    ],
)
def test_unescaped_password_is_redacted(url, expected):
    assert redact_urls(f"cannot open '{url}'") == f"cannot open '{expected}'"


def test_further_pages_of_a_search_are_reported(rng, run_cli):
    write_scenes(rng, "a.tif", "b.tif", "c.tif")
    write_collection()
    page = json.loads(Path("items.json").read_text()) | {"links": [{"rel": "next", "href": "2"}]}
    Path("items.json").write_text(json.dumps(page))
    assert (
        "one page of a search" in run_cli(f"task=sar solver=lee {OPTIONS} input=items.json").stderr
    )
