"""Fetches a file whose size and checksum are known, and keeps it in the user's cache."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from nbgrad.devices import disk_cache

_TIMEOUT_SECONDS, _CHUNK_BYTES = 30, 1 << 16


class Remote(NamedTuple):
    mirrors: tuple[str, ...]  # each the address of a folder
    nbytes: int
    sha256: str


def fetch(dataset: str, name: str, remote: Remote) -> bytes:
    """A file's contents: from the cache, or else from the first mirror that has them right."""
    import pooch
    from tqdm.auto import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        def update(self, count: int) -> None:
            if self.n > remote.nbytes + _CHUNK_BYTES:
                raise ValueError(f"it should have {remote.nbytes:,} bytes, and has more")
            super().update(count)

    def download(*arguments: object) -> None:
        with Bar(desc=name, total=remote.nbytes, unit="B", unit_scale=True) as bar:
            pooch.HTTPDownloader(bar, _CHUNK_BYTES, timeout=_TIMEOUT_SECONDS)(*arguments)

    folder, failures = disk_cache.directory() / "datasets" / dataset, []
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    for mirror in remote.mirrors:
        with TemporaryDirectory() as spare:  # a cache that cannot be written costs only another download
            home = folder if os.access(folder, os.W_OK) or os.path.exists(folder / name) else spare
            try:
                return Path(pooch.retrieve(mirror + name, remote.sha256, name, home, downloader=download)).read_bytes()
            except (OSError, ValueError) as error:
                failures.append(f"{mirror}{name}: {error}")
    raise OSError("\n  ".join([f"cannot get {name}. To read a copy that you have, give its folder=.", *failures]))
