"""Reading CSV as spreadsheets save it."""

import csv
import io
import itertools
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path

from support.errors import UserError
from support.files import FORMULA

Row = tuple[str, dict[str, str], str]  # where it is, its cells by their columns' names in snake case, and the delimiter


def read_table(path: Path, is_header: Callable[[list[str]], object], columns: str) -> Iterator[Row]:
    """The rows under the header that are not empty. `columns` describes the header, for a file that has none."""
    lines = io.StringIO(unicodedata.normalize("NFC", path.read_text("utf-8-sig", errors="replace"))).readlines()
    try:
        for skipped, delimiter in itertools.product(range(min(len(lines), 20)), ",;\t"):  # a title may come first
            reader = csv.reader(lines[skipped:], delimiter=delimiter, skipinitialspace=True)
            if is_header(header := [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in next(reader)]):
                break
        else:
            raise UserError(f"{path} needs to be a UTF-8 CSV with a row that names its columns: {columns}")
        for cells in reader:
            where = f"{path}, line {skipped + reader.line_num}"
            cells = [re.sub(rf"^'(?=[{re.escape(FORMULA)}\d])|\0", "", cell).strip() for cell in cells]
            if any(cells[len(header) :]):
                raise UserError(f"{where} has more cells than there are columns; quote those that hold {delimiter!r}")
            if any(cells):
                yield where, dict(itertools.zip_longest(header, cells[: len(header)], fillvalue="")), delimiter
    except csv.Error as error:
        raise UserError(f"{path} is not a CSV ({error}); is a quote left open?") from None


def to_number(text: str, where: str, decimal_comma: bool = False) -> float:
    """NaN if it is empty. A comma marks decimals; unless that is known, one that could mark thousands is refused."""
    text = text.replace("\N{MINUS SIGN}", "-")
    if not decimal_comma and re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text):
        raise UserError(f"{where}: the comma in {text} may mark decimals or thousands; write it with a point")
    try:
        return float(text.replace(",", ".") or "nan")
    except ValueError:
        raise UserError(f"{where}: {text!r} is not a plain number") from None
