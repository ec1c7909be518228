"""Text and JSON files as people save them: any common encoding, any line ending."""

import json
import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import chardet

from mams_patches.data.fields import MAX_JSON_DEPTH, MAX_LINE_CHARACTERS, MAX_TEXT_BYTES, MIB
from mams_patches.errors import UserError

log = logging.getLogger(__name__)

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Nearly any bytes pass for Windows-1252. A run of five accents, or a character of UTF-8, shows that they are not.
_GARBLED = re.compile(
    rb"[\x80-\xff]{5}|[\xc2-\xdf][\x80-\xbf]|(\xe0[\xa0-\xbf]|[\xe1-\xef][\x80-\xbf])[\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{3}"
)


@dataclass(frozen=True)
class TextFile:
    """Decoded text, with the name that messages call it by."""

    name: str
    text: str

    @classmethod
    def read(cls, path: Path) -> "TextFile":
        return cls.decode(str(path), read_bytes(path))

    @classmethod
    def decode(cls, name: str, data: bytes) -> "TextFile":
        text = _decode(name, data).removesuffix("\x1a")  # DOS tools end a file with Ctrl-Z
        if "\0" in text:
            line = text.count("\n", 0, text.index("\0")) + 1
            raise UserError(f"{name}, line {line}: a NUL byte, so this is not a text file. Save it as UTF-8 text.")
        # Among line feeds, a lone carriage return is part of a caption; MSVD has some.
        text = text.replace("\r\n", "\n") if "\n" in text.rstrip() else text.replace("\r", "\n")
        return cls(name, text.replace("\ufeff", ""))  # joined files keep a mark at each seam

    def where(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def lines(self) -> Iterator[tuple[int, str]]:
        """Every line with its number. Unlike str.splitlines, only a line feed ends one."""
        for number, line in enumerate(self.text.split("\n"), 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise UserError(
                    f"{self.where(number)}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                    "Put one record on each line."
                )
            yield number, line

    def looks_like_json(self) -> bool:
        named = self.name.lower().endswith((".json", ".jsonl"))
        return named or re.match(r'\s*(\{\s*["}]|\[\s*[\[{"\]])', self.text) is not None

    def json_values(self) -> list[tuple[int, Any]]:
        """The top-level values with the line each starts on: one for JSON, many for JSON Lines."""
        decoder = json.JSONDecoder(object_pairs_hook=_without_repeated_keys, strict=False)
        text, values, line, counted, end = self.text, [], 1, 0, 0
        gap = re.compile(r"\s*")
        while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count("\n", counted, start), start
            try:
                value, end = decoder.raw_decode(text, start)
                if text.count("[", start, end) + text.count("{", start, end) > MAX_JSON_DEPTH:
                    _check_depth(value)
            except json.JSONDecodeError as error:
                begun = f" in the value that starts on line {line}" if error.lineno != line else ""
                raise UserError(
                    f"{self.where(error.lineno)}: not valid JSON{begun} ({error.msg}, column {error.colno}). "
                    "Mend it, or fetch the file again if it is cut short."
                ) from None
            except RecursionError:
                raise UserError(
                    f"{self.where(line)}: nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it."
                ) from None
            except ValueError as error:
                raise UserError(f"{self.where(line)}: {error}. Mend that value.") from None
            values.append((line, value))
        return values

    def json_document(self) -> Any:
        values = self.json_values()
        if len(values) != 1:
            raise UserError(f"{self.name} holds {len(values)} JSON values, not one. Give the file as it was published.")
        return values[0][1]

    def json_records(self) -> list[tuple[str, Any]]:
        """The rows of JSON Lines or the items of a JSON list, each with its place for messages."""
        values = self.json_values()
        if len(values) == 1 and isinstance(values[0][1], list):
            return [(f"{self.name}, item {number}", item) for number, item in enumerate(values[0][1], 1)]
        return [(self.where(line), value) for line, value in values]


def read_bytes(path: Path) -> bytes:
    try:
        too_large = path.stat().st_size > MAX_TEXT_BYTES
        with path.open("rb") as file:
            # A pipe reports no size, so the read is bounded too.
            data = b"" if too_large else file.read(None if path.is_file() else MAX_TEXT_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}. Check the path.") from None
    if too_large or len(data) > MAX_TEXT_BYTES:
        raise UserError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // MIB} MiB. Split it into parts.")
    return data


def _decode(name: str, data: bytes) -> str:
    found = chardet.detect(data, include_encodings=_ENCODINGS, max_bytes=MAX_TEXT_BYTES, compat_names=False)
    encoding = found["encoding"] or "utf-8"  # It names none for ASCII with control characters, such as colour codes.
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UserError(
            f"{name}, line {line}: not valid {encoding.upper()}, or not a text file. Save it as UTF-8."
        ) from None
    if encoding == "cp1252":
        if garbled := _GARBLED.search(data):
            line = data.count(b"\n", 0, garbled.start()) + 1
            raise UserError(f"{name}, line {line}: a mix of encodings, or another script's. Save it all as UTF-8.")
        log.warning("%s is not UTF-8, so it is read as Windows-1252.", name)
    return text


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated in one object")
    return value


def _check_depth(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_JSON_DEPTH):
        children = (child for parent in level for child in (parent.values() if isinstance(parent, dict) else parent))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise RecursionError
