import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from speckle_runner.cli import data
from speckle_runner.datasets.download import URL_TEMPLATES, list_remote_files


@pytest.fixture
def host(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_download_keeps_only_files_with_matching_checksum(host, monkeypatch, capsys):
    served, argv = Path("served", URL_TEMPLATES["sar"]), ["--only", "sar", "--host", host]
    served.parent.mkdir(parents=True)
    served.write_bytes(b"a scene")
    assert data.main(argv) == 2
    assert "SHA256" in capsys.readouterr().err
    assert not list(Path("data/sar").iterdir())

    (remote_file,) = list_remote_files(["sar"], host)
    matching = remote_file._replace(sha256=hashlib.sha256(b"a scene").hexdigest())
    monkeypatch.setattr(data, "list_remote_files", lambda *_: [matching])
    assert data.main(argv) == 0
    served.unlink()
    assert data.main(argv) == 0
    assert Path("data", remote_file.path).read_bytes() == b"a scene"


def test_checksum_list_covers_every_dataset():
    counts = {name: len(list(list_remote_files([name]))) for name in URL_TEMPLATES}
    assert counts == {
        "set11": 8,
        "t91": 91,
        "bsd400": 400,
        "sar": 1,
        "clic": 41,
        "gb82": 25,
        "naip": 1651,
        "rtc": 126,
        "rtc_test": 126,
        "slc_test": 10,
    }
