"""The URLs, checksums and cache directory of the public benchmark and training data."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import platformdirs
from tqdm import tqdm

from speckle_runner.errors import InputError

DEFAULT_HOST = "https://raw.githubusercontent.com"
OPERA_URL_TEMPLATE = (
    "opera-adt/dist-s1/5508f3b9c79fcc9150483cec57d0d6766247cbfe/tests/test_data/cropped/"
    "10SGD/137/{}"
)
URL_TEMPLATES = {
    "set11": "jianzhangcs/ISTA-Net-PyTorch/f69904068fe1417d149992f8b5c10bc4e24c5feb/data/Set11/{}",
    "t91": "tegg89/SRCNN-Tensorflow/78be1a24697935fc39a3a8cf59a6632264afade7/Train/{}",
    "bsd400": "cszn/DnCNN/e93b27812d3ff523a3a79d19e5e50d233d7a8d0a/TrainingCodes/"
    "DnCNN_TrainingCodes_v1.0/data/Train400/{}",
    "sar": "AIRCentre/SARProcessing.jl/6520ed6a2828aa9695e2add14ee177359a532370/test/testData/"
    "s1a-iw3-slc-vv_subset_hight9800_10400_width11000_11000.tiff",
    "clic": "imazen/codec-corpus/55decfe826d350815e3af3b5ac69b882fb2943d3/clic2025/{}",
    "gb82": "gianni-rosato/gb82-image-set/502f9f94cb73d1ad5c89ce06fe6b100d0a27df8f/png/{}",
    "naip": "jonathanventura/urban-tree-detection-data/78e81bdbb484048472e77cbedd3afb49a6b621c6/"
    "images/{}",
    "rtc": OPERA_URL_TEMPLATE,
    "rtc_test": OPERA_URL_TEMPLATE,
    "slc_test": "Drew-1771/SAR2SAR/90dbb7eacfb55fe32e2312da4baa1978b5520325/src/test_data/"
    "s1_test_data/{}",
}


class RemoteFile(NamedTuple):
    """A file to download. `path` is relative to the data directory."""

    path: str
    url: str
    sha256: str


def get_default_data_dir() -> str:
    """Return `$SPECKLE_DATA` if it is set, and otherwise the user's cache directory."""
    return os.getenv("SPECKLE_DATA") or platformdirs.user_cache_dir("speckle-runner")


def list_remote_files(datasets: Sequence[str], host: str = DEFAULT_HOST) -> Iterator[RemoteFile]:
    """Yield the files of the named data sets, as listed in `datasets.sha256`."""
    for line in Path(__file__).with_name("datasets.sha256").read_text("utf-8").splitlines():
        sha256, path = line.split()
        dataset, name = path.split("/", 1)
        if dataset in datasets:
            url = f"{host.rstrip('/')}/{URL_TEMPLATES[dataset].format(name)}"
            yield RemoteFile(path, url, sha256)


def download_files(remote_files: Sequence[RemoteFile], data_dir: Path) -> None:
    """Download the files that are missing or corrupt, discarding any with a wrong checksum."""
    import pooch  # It imports requests, which is slow and needed only here.

    pooch.get_logger().setLevel("WARNING")
    for path, url, sha256 in tqdm(remote_files, unit="file", disable=None):
        target = data_dir / path
        try:
            pooch.retrieve(url, sha256, target.name, target.parent)
        except (OSError, ValueError) as error:
            raise InputError(f"{path} could not be downloaded from {url}: {error}") from error
