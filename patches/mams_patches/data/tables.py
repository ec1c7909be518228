"""Tables as spreadsheets save them: any common delimiter, with titles above the header and empty rows anywhere."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from mams_patches.data.fields import plain_key
from mams_patches.data.text_files import TextFile
from mams_patches.errors import UserError

_DELIMITERS = ",\t;|"
_HEADER_SEARCH_LINES = 50


@dataclass(frozen=True)
class Table:
    file: TextFile
    lines: list[str]
    delimiter: str
    header_line: int
    columns: list[str]  # as plain keys

    def rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Each row's place and its cells that are not empty."""
        return ((self.file.where(start + 1), cells) for start, _, cells in self.spans())

    def spans(self) -> Iterator[tuple[int, int, dict[str, str]]]:
        """The same cells, after the start and the end of their row in `lines`."""
        if repeated := [name for name in self.columns if name and self.columns.count(name) > 1]:
            raise UserError(f"{self.file.where(self.header_line)}: two columns are called {repeated[0]}. Rename one.")
        reader = csv.reader(self.lines[self.header_line :], delimiter=self.delimiter, skipinitialspace=True)
        end = self.header_line
        while True:
            start, where = end, self.file.where(end + 1)
            try:
                cells = next(reader, None)
                if cells is None:
                    return
                end = self.header_line + reader.line_num
                if end - start > 1 or any(cell.endswith("\n") for cell in cells):
                    self._check_quotes(start, end)
            except csv.Error:
                raise UserError(
                    f'{where}: a quote is not closed, or a cell is too long. Close the ", or write it as "".'
                ) from None
            cells = [cell.strip() for cell in cells]
            if any(cells[len(self.columns) :]):
                raise UserError(
                    f"{where}: {len(cells)} cells under {len(self.columns)} columns. "
                    f"Put quotes around a caption that holds {self.delimiter!r}."
                )
            row = {name: cell for name, cell in zip(self.columns, cells, strict=False) if name and cell}
            # Joined files repeat the header.
            if row and not all(plain_key(cell) == name for name, cell in row.items()):
                yield start, end, row

    def _check_quotes(self, start: int, end: int) -> None:
        """A stray quote within a line does no harm, but one that swallows the next rows must not pass."""
        for _ in csv.reader(self.lines[start:end], delimiter=self.delimiter, skipinitialspace=True, strict=True):
            pass


def find_table(file: TextFile, is_header: Callable[[Sequence[str]], bool]) -> Table | None:
    """The table under the first line that `is_header` accepts, given its cells as plain keys."""
    lines = [line.replace("\r", " ") + "\n" for _, line in file.lines()]
    for number, line in enumerate(lines[:_HEADER_SEARCH_LINES], 1):
        for delimiter in sorted(_DELIMITERS, key=line.count, reverse=True):
            try:
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            except csv.Error:
                continue
            if is_header(columns := [plain_key(cell) for cell in cells]):
                return Table(file, lines, delimiter, number, columns)
    return None


def unguarded(row: dict[str, str]) -> dict[str, str]:
    """Without the apostrophe that keeps a spreadsheet from running a cell as a formula."""
    return {name: re.sub(r"^'(?=\s*[=+\-@])", "", cell) for name, cell in row.items()}
