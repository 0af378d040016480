"""Turns a compiler's log into errors that quote the source's lines."""

from __future__ import annotations

import re
from collections.abc import Iterator

from nbgrad.devices.raw.launch import Code, KernelFailure

_MOST_ERRORS = 5
_FORMS = [
    r"^.*?:(?P<line>\d+):(?P<column>\d+): (?:fatal )?error: (?P<what>.*)",  # Clang and LLVM
    r"^error: .*?:(?P<line>\d+):(?P<column>\d+)(?: <Spelling=.*?>)?: (?P<what>.*)",  # PoCL
    r"^kernel\.cu\((?P<line>\d+)\): (?:catastrophic )?error(?: #[\w-]+)?: (?P<what>.*)",  # NVRTC
]
_NAGA = re.compile(r"error: (?P<what>.*)\n\s*┌─ .*?:\d+:\d+\n(?P<rest>(?:.*\n?)*)")
_HINTS = {
    "llvm": "LLVM IR names each value once, and ends each block with br or ret.",
    "cuda": "NVRTC has no headers here. Its built-in functions and variables need none.",
}

Error = tuple[int, int, str]  # the line and column, from 1, and what is wrong. 0 is a column that is not known


class CompileError(KernelFailure):
    """`lines` are those that the compiler blames, and `log` is all that it said."""

    lines: tuple[int, ...] = ()
    log: str = ""


def compile_error(code: Code, log: str) -> CompileError:
    source = code.text.split("\n")
    errors = list(dict.fromkeys(_errors(code.language, log, source)))
    parts = [_quoted(error, source) for error in errors[:_MOST_ERRORS]] or [log.strip()[:2000]]
    if len(errors) > _MOST_ERRORS:
        parts.append(f"There are {len(errors) - _MOST_ERRORS} more, which may only follow from these.")
    if re.search(r"multiple definition|does not have terminator|cannot open source file|could not open source", log):
        parts.append(_HINTS.get(code.language, ""))
    error = CompileError("\n\n".join([f"the {code.language} source does not compile.", *parts]).rstrip())
    error.lines, error.log = tuple(line for line, _, _ in errors), log
    return error


def _errors(language: str, log: str, source: list[str]) -> Iterator[Error]:
    if language == "wgsl":
        yield from _naga_errors(log)
        return
    found = [match for form in _FORMS for match in re.finditer(form, log, re.MULTILINE)]
    for match in found:
        yield int(match["line"]), int(match.groupdict().get("column", 0)), match["what"].strip()
    if language == "llvm" and not found:
        # The verifier quotes instructions, or a missing function is named, but neither comes with a line.
        what, *quoted = log.strip().splitlines() or [""]
        wanted = [text.partition("=")[0].strip() + " =" for text in quoted if "=" in text][-1:]
        wanted += [f"@{name}(" for name in re.findall(r"^@(\w+) is declared", log)]
        for number, line in enumerate(source, 1):
            if any(text in " ".join(line.split()) for text in wanted):
                yield number, 0, what
                return


def _naga_errors(log: str) -> Iterator[Error]:
    """Naga underlines spans, of which the last is the most exact, and may add notes."""
    if not (found := _NAGA.search(log)):
        return
    marks = list(re.finditer(r"^\s*(\d+) │ .*\n\s*│ [│ ]*?\^+ ?(.*)", found["rest"], re.MULTILINE))
    place = re.search(r"┌─ .*?:(\d+):(\d+)", log)
    assert place
    line = int(marks[-1][1]) if marks else int(place[1])
    notes = re.findall(r"^\s*= (.*)", found["rest"], re.MULTILINE)
    yield line, int(place[2]) * (line == int(place[1])), ". ".join([found["what"].strip(), *notes])


def _quoted(error: Error, source: list[str]) -> str:
    line, column, what = error
    line = min(line, len("\n".join(source).rstrip().split("\n")))  # a missing brace is missed only past the end
    text = source[line - 1]
    caret = f"\n      | {' ' * len(text[: column - 1].expandtabs(4))}^" if 0 < column <= len(text) + 1 else ""
    return f"line {line}: {what}\n{line:5} | {text.expandtabs(4)}{caret}"
