import gzip
import hashlib
import io
import struct
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from nbgrad.nn import datasets
from nbgrad.nn.downloading import Remote
from tests.oracle import assert_close, sample

DEBIAN = Path("/usr/share/datasets/fashion-mnist")
SHAPES = {name: (count // 5000, *rest) for name, (count, *rest) in datasets._IDX_SHAPES.items()}
ARRAYS = {name: sample(*shape, low=0, high=256 if shape[1:] else 10, dtype=np.uint8) for name, shape in SHAPES.items()}
FIRST, LABELS = list(SHAPES)[:2]
PHOTOS, CLASSES = sample(18, 3, 32, 32, low=0, high=256, dtype=np.uint8), np.arange(18, dtype=np.uint8) % 10
BATCHES = {
    name: b"".join(CLASSES[at].tobytes() + PHOTOS[at].tobytes() for at in range(3 * number, 3 * number + 3))
    for number, name in enumerate(datasets._BATCHES)
}
ARCHIVE = "cifar-10-binary.tar.gz"


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + struct.pack(f">{array.ndim}I", *array.shape) + array.tobytes()


def archive(batches):
    """As in the real one, the batches are out of order and among other files."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, data in {"readme.html": b"<html>", **dict(reversed(batches.items()))}.items():
            member = tarfile.TarInfo(f"cifar-10-batches-bin/{name}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Stands in for every mirror, with small files, so that no test reaches the network or the user's cache."""
    contents = {
        "mnist": {f"{name}.gz": gzip.compress(idx(array)) for name, array in ARRAYS.items()},
        "fashion-mnist": {f"{name}.gz": gzip.compress(idx(array // 2)) for name, array in ARRAYS.items()},
        "cifar-10": {ARCHIVE: archive(BATCHES)},
    }
    files = {f"/{x}/{key}/{name}": data for x in "ab" for key in contents for name, data in contents[key].items()}
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(200 if self.path in files else 404)
            self.send_header("Content-Length", len(files.get(self.path, b"")))
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        mirrors = {key: tuple(f"http://127.0.0.1:{http.server_port}/{x}/{key}/" for x in "ab") for key in contents}
        remotes = {
            key: [Remote(mirrors[key], len(data), hashlib.sha256(data).hexdigest()) for data in contents[key].values()]
            for key in contents
        }
        monkeypatch.setattr(datasets, "_REMOTES", remotes)
        monkeypatch.setattr(datasets, "_IDX_SHAPES", SHAPES)
        monkeypatch.setattr(datasets, "_BATCH_SHAPE", (3, 3073))
        monkeypatch.setenv("NBGRAD_CACHE_DIR", str(tmp_path))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(files=files, requests=requests, folder=tmp_path / "datasets" / "mnist")
        http.shutdown()


@pytest.fixture
def saved(server, tmp_path):
    """Writes files into a folder of the user's. Nothing may be downloaded."""

    def save(files):
        for name, data in files.items():
            (tmp_path / "mine" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "mine" / name).write_bytes(data)
        return tmp_path / "mine"

    yield save
    assert not server.requests


def assert_equal(tensors, arrays):
    for tensor, array in zip(tensors, arrays, strict=True):
        assert tensor.dtype.name == "uint8"
        assert_close(tensor, array[:, None] if array.ndim == 3 else array)


def assert_digits(**options):
    assert_equal(datasets.mnist(**options), ARRAYS.values())


def assert_photos(**options):
    assert_equal(datasets.cifar10(**options), (PHOTOS[:15], CLASSES[:15], PHOTOS[15:], CLASSES[15:]))


@pytest.mark.parametrize(("check", "files"), [(assert_digits, 4), (assert_photos, 1)])
def test_downloads_once_with_a_progress_bar(server, capsys, check, files):
    check()
    assert "gz: 100%" in capsys.readouterr().err
    check()
    assert len(server.requests) == files and not capsys.readouterr().err


def test_fashion_is_kept_apart(server):
    assert_digits()
    assert_equal(datasets.mnist(fashion=True), [array // 2 for array in ARRAYS.values()])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-20],
        lambda data: data + bytes(200_000),
        lambda data: data[:4] + b"time" + data[8:],  # gzip's own checksum would not notice
        lambda data: b"<html>Sign in</html>",
    ],
    ids=["cut short", "too long", "wrong checksum", "a web page"],
)
def test_a_bad_mirror_or_cached_file_is_passed_over(server, damage):
    bad = server.files[f"/a/mnist/{FIRST}.gz"] = damage(server.files[f"/a/mnist/{FIRST}.gz"])
    server.folder.mkdir(parents=True)
    (server.folder / f"{FIRST}.gz").write_bytes(bad)
    assert_digits()
    assert (server.folder / f"{FIRST}.gz").read_bytes() == server.files[f"/b/mnist/{FIRST}.gz"]


def test_a_cache_that_cannot_be_written(server):
    server.folder.parent.write_text("a file is in the way")
    assert_digits()


def test_failure_says_what_each_mirror_did(server):
    del server.files[f"/a/mnist/{FIRST}.gz"]
    server.files[f"/b/mnist/{FIRST}.gz"] = server.files[f"/b/mnist/{FIRST}.gz"][::-1]
    with pytest.raises(OSError, match=r"(?s)folder=.*404.*SHA256"):
        datasets.mnist()
    assert not any(server.folder.iterdir())


@pytest.mark.parametrize(
    "spell",
    ["{}.gz".format, str, "raw/{}".format, lambda name: name.replace("-idx", ".idx"), lambda x: f"{x}.gz".upper()],
)
def test_digits_from_a_folder(saved, spell):
    pack = gzip.compress if spell(FIRST).lower().endswith(".gz") else bytes
    assert_digits(folder=str(saved({spell(name): pack(idx(array)) for name, array in ARRAYS.items()})))


@pytest.mark.parametrize(
    "files",
    [
        {ARCHIVE: archive(BATCHES)},
        {ARCHIVE.removesuffix(".gz"): gzip.decompress(archive(BATCHES))},
        BATCHES,
        {f"cifar-10-batches-bin/{name}": data for name, data in BATCHES.items()},
    ],
    ids=["the archive", "unzipped", "batches", "unpacked"],
)
def test_photos_from_a_folder(saved, files):
    assert_photos(folder=saved(files))


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (FIRST, gzip.compress(idx(ARRAYS[FIRST]))[:-20], "cut short"),
        (FIRST, b"<html>", "damaged"),
        (FIRST, gzip.compress(idx(ARRAYS[FIRST][:3])), r"shape \(12, 28, 28\)"),
        (LABELS, gzip.compress(idx(np.full(12, 37, np.uint8))), "label 37"),
    ],
    ids=["cut short", "a web page", "wrong shape", "another data set"],
)
def test_a_bad_file_in_a_folder_is_named(saved, name, data, message):
    folder = saved({f"{other}.gz": gzip.compress(idx(array)) for other, array in ARRAYS.items()} | {f"{name}.gz": data})
    with pytest.raises(ValueError, match=f"{name}.gz.*{message}"):
        datasets.mnist(folder=folder)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (archive(BATCHES)[:30_000], "cut short"),
        (archive(BATCHES)[:-8] + bytes(8), "damaged"),
        (archive(BATCHES | {"test_batch.bin": b"12"}), "not a whole batch"),
        (archive(dict(list(BATCHES.items())[1:])), "no data_batch_1.bin"),
    ],
    ids=["cut short", "wrong checksum", "a short batch", "a missing batch"],
)
def test_a_bad_archive_is_named(saved, data, message):
    with pytest.raises(ValueError, match=f"{ARCHIVE}.*{message}"):
        datasets.cifar10(folder=saved({ARCHIVE: data}))


def test_all_that_a_folder_lacks_is_named(saved):
    folder = saved({FIRST: idx(ARRAYS[FIRST]), "data_batch_1": b"a pickle"})
    with pytest.raises(FileNotFoundError, match=", ".join(list(SHAPES)[1:])):
        datasets.mnist(folder=folder)
    with pytest.raises(FileNotFoundError, match="binary version"):
        datasets.cifar10(folder=folder)


@pytest.mark.needs(str(DEBIAN))
def test_the_real_fashion_mnist():
    x_train, y_train, x_test, y_test = (tensor.numpy() for tensor in datasets.mnist(fashion=True, folder=DEBIAN))
    assert (x_train.shape, x_test.shape) == ((60000, 1, 28, 28), (10000, 1, 28, 28))
    assert np.bincount(y_train).tolist() == [6000] * 10 and np.bincount(y_test).tolist() == [1000] * 10
    assert x_train.mean() / 255 == pytest.approx(0.2860, abs=1e-4)
