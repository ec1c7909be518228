"""Sections as Markdown, LaTeX and HTML, and records as CSV. In each, what a user wrote stays text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2
from pylatexenc.latexencode import unicode_to_latex
from tabulate import tabulate

from mams_tools.reproduce.report.sections import Section

# Only what could start markup, so that the file reads well in a terminal too: [1, 2] is no link without a target.
_MARKDOWN = re.compile(r"[\\`*<>|&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])")


def as_markdown(sections: Sequence[Section]) -> str:
    parts = []
    for section in sections:
        header, *lines = (list(map(_markdown, line)) for group in ([section.header], *section.groups) for line in group)
        sides = ["left" if column < section.text_columns else "right" for column in range(len(header))]
        parts += [
            f"## {_markdown(section.title)}",
            tabulate(lines, header, "pipe", colalign=sides, disable_numparse=True),
            *([f"![The table as a plot]({section.plot}.png)"] if section.plot else []),
            "\n".join(f"{number}. {_markdown(note)}" for number, note in enumerate(section.notes, 1)),
        ]
    return "\n\n".join(parts) + "\n"


def as_latex(sections: Sequence[Section]) -> str:
    marks: dict[str, Any] = {"variable_start_string": "<<", "variable_end_string": ">>", "comment_start_string": "<#"}
    marks |= {"block_start_string": "<@", "block_end_string": "@>"}
    return _render("report.tex", {"sections": sections}, finalize=_latex, **marks)


def as_html(sections: Sequence[Section], plots: Mapping[str, str]) -> str:
    """`plots` are data URLs, by the sections' names for them."""
    return _render("report.html", {"sections": sections, "plots": plots}, autoescape=True)


def as_csv(columns: Sequence[str], records: Sequence[Mapping[str, Any]]) -> str:
    writer = csv.DictWriter(file := io.StringIO(), columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({key: _spreadsheet(value) for key, value in record.items()} for record in records)
    return file.getvalue()


def _render(name: str, values: Mapping[str, Any], **options: Any) -> str:
    loader = jinja2.PackageLoader("mams_tools.reproduce.report")
    options |= {"undefined": jinja2.StrictUndefined, "trim_blocks": True, "keep_trailing_newline": True}
    return jinja2.Environment(loader=loader, **options).get_template(name).render(values)


def _one_line(text: str) -> str:
    return " ".join("".join(letter if letter.isprintable() else " " for letter in text).split())


def _markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", _one_line(text))


def _latex(value: Any) -> str:
    """Other scripts become code points, because pdflatex cannot set them without fonts that a paper may not load."""
    parts = (
        unicode_to_latex(letter, unknown_char_policy="unihex", unknown_char_warning=False)
        if letter <= "\xff"
        else f"U+{ord(letter):04X}"
        for letter in _one_line(str(value))
    )
    return "".join(parts)


def _spreadsheet(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula, as some of MSVD's ids do."""
    if isinstance(value, str):
        return re.sub(r"^(?=[=+\-@])", "'", _one_line(value))
    return float(f"{value:.6g}") if isinstance(value, float) else value
