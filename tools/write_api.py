"""Writes docs/api.md from the docstrings."""

import inspect
import re
from pathlib import Path

import nbgrad
from nbgrad import fft, linalg, models, nn, special
from nbgrad.extend.method import CustomKernels, Factorisations
from nbgrad.tensor.ops import Families

PAGE = Path(__file__).parent.parent / "docs/api.md"
INTRODUCTION = """# The API

The first paragraph of each docstring. `help(Tensor.sum)`, or `Tensor.sum?` in Jupyter, gives the rest and an example.
[Tensors](tensors.md) covers what the methods share. `make docs` writes this page.

A tensor also has `shape`, `ndim`, `dtype`, `device`, `grad`, `requires_grad`, and Python's operators.
Only the names in a module's `__all__`, and the public methods of those, are promised to keep working.
"""


def signature_of(member, is_method):
    """Without annotations, or a method's receiver."""
    if not callable(member) or member is nbgrad.Op or member is nbgrad.dtypes:  # only their attributes are used
        return ""
    signature = inspect.signature(member)
    kept = [one.replace(annotation=one.empty) for one in signature.parameters.values()]
    kept = [one.replace(name="x") if one.name == "self" else one for one in kept if one.name != "self" or not is_method]
    return re.sub(r"<[^<>]*>", "…", str(signature.replace(parameters=kept, return_annotation=signature.empty)))


def table(members, are_methods):
    names = {}
    for name, member in members:
        names.setdefault(id(member), (member, []))[1].append(name)
    yield from ("| Name | Does |", "| --- | --- |")
    for member, (name, *others) in names.values():
        summary = " ".join((inspect.getdoc(member) or "").partition("\n\n")[0].split()).replace("|", r"\|")
        also = "".join(f", `{other}`" for other in others)
        yield f"| `{name}{signature_of(member, are_methods)}`{also} | {summary} |"


def methods(holder):
    own = [name for name in vars(holder) if not name.startswith("_")]
    return [(name, getattr(holder, name)) for name in own]


def sections():
    for module in (nbgrad, fft, linalg, special, nn, nn.optim, nn.lr_scheduler, nn.state, nn.datasets, models):
        members = [(name, getattr(module, name)) for name in module.__all__]
        yield f"`{module.__name__}`", [(name, one) for name, one in members if not inspect.ismodule(one)]
    for family in (*Families.__bases__, Factorisations, CustomKernels):
        words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", family.__name__).lower()
        yield f"`Tensor`: {words}", methods(family)


def page():
    tables = {title: table(members, title.startswith("`Tensor`")) for title, members in sections() if members}
    parts = ["\n".join([f"## {title}", "", *rows]) + "\n" for title, rows in tables.items()]
    return "\n".join([INTRODUCTION, *parts])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
