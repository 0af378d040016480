"""`python -m nbgrad` lists the devices. `check DEVICE` tests one, and `tutorials DIR` copies the notebooks."""

from __future__ import annotations

import argparse
import re
import shutil
import sys
from pathlib import Path

from nbgrad.devices.system import calls

_PACKAGE = Path(__file__).parent


def list_devices() -> None:
    from nbgrad.report.views.devices import devices_view
    from nbgrad.report.views.text import as_text

    print(as_text(devices_view(), in_colour=sys.stdout.isatty()))


def copy_tutorials(folder: Path) -> None:
    """The lessons go in the folder, and the real work in `notebooks` below it. What is there already is kept."""
    home = _PACKAGE if (_PACKAGE / "tutorials").is_dir() else _PACKAGE.parent  # a wheel, or else a checkout
    copied = 0
    for source, destination, reference in (
        (home / "tutorials", folder, b"reference"),
        (home / "notebooks", folder / "notebooks", b"../reference"),
    ):
        destination.mkdir(parents=True, exist_ok=True)
        for notebook in sorted(source.glob("*.ipynb")):
            text = re.sub(rb"\]\(\.\./(docs|nbgrad)/", rb"](" + reference + rb"/\1/", notebook.read_bytes())
            if not (copy := destination / notebook.name).exists():
                copy.write_bytes(text)
                copied += 1
            elif copy.read_bytes() != text:
                print(f"Kept your {copy}. Delete it to get a fresh one.")
    _copy_reference(home, folder / "reference")
    print(f"Copied {copied} notebook{'s' * (copied != 1)}. Open them with: jupyter lab {calls.quote(str(folder))}")


def _copy_reference(home: Path, folder: Path) -> None:
    """The manual and the source, which the lessons link to. JupyterLab opens nothing outside its own folder."""
    if folder.exists():
        print(f"Kept your {folder}. Delete it to get this version's manual and source.")
        return
    not_source = shutil.ignore_patterns("__pycache__", "docs", "tutorials", "notebooks")
    shutil.copytree(home / "docs", folder / "docs", copy_function=shutil.copyfile)
    for page in (folder / "docs").glob("*.md"):
        # A link to anything else in the repository becomes plain text. The lessons and the notebooks are now above it.
        text = re.sub(rb"\[([^][]*)\]\(\.\./(?!nbgrad|tutorials|notebooks)[^)]*\)", rb"\1", page.read_bytes())
        page.write_bytes(re.sub(rb"\]\(\.\./(?:tutorials/?|(notebooks/))", rb"](../../\1", text))
    shutil.copytree(_PACKAGE, folder / "nbgrad", ignore=not_source, copy_function=shutil.copyfile)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m nbgrad", description="With no command, lists the devices.")
    commands = parser.add_subparsers(dest="command")
    tutorials = commands.add_parser("tutorials", help="copy the course and the example notebooks to a folder")
    tutorials.add_argument("folder", metavar="DIR", type=Path, help="it is made if need be, and nothing is overwritten")
    checking = commands.add_parser("check", help="test and time a device, and print a table that you can send us")
    checking.add_argument("device", metavar="DEVICE", nargs="?", help="such as CUDA or CL:1; or else the default one")
    arguments = parser.parse_args()
    if arguments.command is None:
        return list_devices()
    if arguments.command == "check":
        from nbgrad.selftest.command import check

        return check(arguments.device)
    try:
        copy_tutorials(arguments.folder.expanduser())
    except OSError as problem:
        sys.exit(f"cannot copy the tutorials to {problem.filename or arguments.folder}: {problem.strerror}.")


if __name__ == "__main__":
    main()
