"""What programs write into one cell of a table: lists and ranges of time."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from mams_patches.data.fields import collapse_whitespace, quoted
from mams_patches.errors import UserError

_STRING = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_NUMPY = re.compile(rf"({_STRING})|\b(?:np\.\w+|array|list)(?=\()|,\s*dtype=[^)]*|\b(nan)\b")
_ITEM_END = re.compile(rf"""({_STRING}|[\d.\])}}])(\s+(?=['"\[({{\d.]))?""")
_LIST = re.compile(r"\[.*\]|(?:array)?\(.*\)")
_QUOTED_ITEMS = re.compile(r"""\[\s*['"].*['"],\s*['"]""")
_CURLY_LIST = re.compile(r"\[[‘’“”](.*)['\"’”]\]")  # as a word processor leaves it
_CURLY_COMMA = re.compile(r"['\"’”], ?['\"‘’“”]")
_RANGE = re.compile(r"(\d[\d:.,]*)\s*(?:-+>?|–|~|to)\s*(\d[\d:.,]*)")


def listed(value: Any, where: str) -> Any:
    """The list that JSON, Python or NumPy printed as this text. Any other value comes back as it is."""
    if not isinstance(value, str) or not ("[" in value or "(" in value):
        return value
    if not _LIST.fullmatch(text := collapse_whitespace(value)):
        return value
    if (curly := _CURLY_LIST.fullmatch(text)) and len(items := _CURLY_COMMA.split(curly[1])) > 1:
        return items
    if not isinstance(items := _literal(text), list | tuple):
        if _QUOTED_ITEMS.match(text):
            raise UserError(f"{where}: the list {quoted(text)} cannot be read. Mend its quotes, or write it as JSON.")
        return value
    if ... in items and len(items) > 1:
        raise UserError(f"{where}: the list {quoted(text)} was shortened with `...`. Save it whole, as JSON.")
    return list(items)


def _literal(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    text = _NUMPY.sub(lambda found: found[1] or ("None" if found[2] else ""), text)
    # NumPy prints no commas, and Python would join its neighbouring strings into one.
    text = _ITEM_END.sub(lambda found: found[1] + ("," if found[2] else ""), text)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about backslashes in the text
        return ast.literal_eval(text)
    return None


def time_pair(value: Any) -> tuple[Any, Any] | None:
    """The two ends of `[1, 2.5]`, `{"start": 1, "end": 2.5}` or `0:01-0:02.5`, not yet parsed."""
    if isinstance(value, str) and (found := _RANGE.fullmatch(value.strip())):
        is_date = re.fullmatch(r"\d{4}-\d\d|\d{8}-\d{4,6}", found[0])
        is_label = re.fullmatch(r"\d-\d", found[0]) and found[1] >= found[2]
        return None if is_date or is_label else (found[1], found[2])
    if isinstance(value, dict) and value.keys() == {"start", "end"}:
        return value["start"], value["end"]
    if isinstance(value, list | tuple) and len(value) == 2 and all(map(is_time, value)):
        return value[0], value[1]
    return None


def is_time(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and bool(re.fullmatch(r"\s*[\d:.,]+\s*", value)))
