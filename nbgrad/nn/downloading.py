"""Fetches a file whose size and checksum are known, and keeps it in the user's cache."""

from __future__ import annotations

import contextlib
import hashlib
import io
from typing import NamedTuple

from nbgrad.devices import disk_cache as cache
from nbgrad.formats.atomic import replacing

_TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 1 << 16


class Remote(NamedTuple):
    mirrors: tuple[str, ...]  # each the address of a folder
    nbytes: int
    sha256: str


def fetch(dataset: str, name: str, remote: Remote) -> bytes:
    """A file's contents: from the cache, or else from the first mirror that has them right."""
    import http.client

    path, failures = cache.directory() / "datasets" / dataset / name, []
    try:
        with path.open("rb") as file:
            return _checked(file.read(remote.nbytes + 1), remote)
    except ValueError as error:
        failures.append(f"{path}: {error}")
    except OSError:
        pass
    for mirror in remote.mirrors:
        try:
            data = _checked(_download(mirror + name, name, remote.nbytes), remote)
        except (OSError, ValueError, http.client.HTTPException) as error:
            failures.append(f"{mirror}{name}: {error}")
            continue
        with contextlib.suppress(OSError):  # a cache that is full or read-only costs only another download
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as temporary:
                temporary.write_bytes(data)
        return data
    raise OSError("\n  ".join([f"cannot get {name}. To read a copy that you have, give its folder=.", *failures]))


def _download(address: str, title: str, nbytes: int) -> bytes:
    """It stops soon after `nbytes`, however much the server has to send."""
    import urllib.request

    from tqdm.auto import tqdm

    data = io.BytesIO()
    with (
        urllib.request.urlopen(address, timeout=_TIMEOUT_SECONDS) as response,
        tqdm(desc=title, total=nbytes, unit="B", unit_scale=True) as bar,
    ):
        while data.tell() <= nbytes and (chunk := response.read(_CHUNK_BYTES)):
            bar.update(data.write(chunk))
    return data.getvalue()


def _checked(data: bytes, remote: Remote) -> bytes:
    if len(data) != remote.nbytes:
        found = "more" if len(data) > remote.nbytes else f"{len(data):,}"
        raise ValueError(f"it should have {remote.nbytes:,} bytes, and has {found}")
    if (digest := hashlib.sha256(data).hexdigest()) != remote.sha256:
        raise ValueError(f"its SHA-256 checksum should be {remote.sha256}, and is {digest}")
    return data
