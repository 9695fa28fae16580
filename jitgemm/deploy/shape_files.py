"""Reading shapes from CSV files, as tuners write them and as spreadsheets save them."""

import csv
import os
import re
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from jitgemm.jit.progress import logger
from jitgemm.problem.gemm import FLOAT_BYTES
from jitgemm.problem.shapes import MoeShape, Shape

MAX_FILE_BYTES = 64 << 20

_SEPARATORS = ",;\t| "
_MOE_COLUMNS = ("token", "model_dim", "inter_dim", "expert", "topk", "q_type", "use_g1u1")  # AITER's fmoe files
_COLUMNS = ("m", "n", "k", "b", "scales", "mode", "groups", "bias_dtype", "out_dtype", "weight_layout", *_MOE_COLUMNS)
_SCALES_BY_QUANT_TYPE = {"per_tensor": "tensor", "per_token": "row", "per_1x128": "block", "per_128x128": "block"}
_TOTAL_LABEL = re.compile(r"(grand |sub)?(totals?|sum):?")
_FORMULA_ERROR = re.compile(r"#(n/a|[\w/]+[!?]|#{4,})")  # as a spreadsheet saves it: #REF!, #DIV/0!
_SCIENTIFIC_NUMBER = re.compile(r"\d(\.\d{1,30})?e\+?\d{1,2}")
_INTEGER = re.compile(r"\+?(\d+|\d{1,3}([,.'’_\s])\d{3}(?:\2\d{3})*)(?:[.,]0{1,2})?")


def read_shapes(path: str | os.PathLike[str], **defaults: Any) -> list[Shape | MoeShape]:
    """The distinct shapes of a file, in its order. `defaults` are `Shape` fields for rows that omit them."""
    with Path(path).open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"{path} exceeds the limit of {MAX_FILE_BYTES >> 20} MiB for a shapes file")
    # Only ASCII cells matter, so labels in another encoding can be replaced.
    lines = content.decode("utf-8-sig", errors="replace").splitlines(keepends=True)
    parser = _TableParser(path, lines)
    try:
        shapes = list(dict.fromkeys(shape for row in parser.parse_rows() for shape in _parse_shapes(row, defaults)))
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}, line {parser.line_number}: {error}") from None
    if not shapes:
        raise ValueError(f"{path} has a header but no shapes")
    return shapes


class _TableParser:
    """Separates data rows from titles, comments and totals. A row with valid sizes is never skipped silently."""

    def __init__(self, path: object, lines: list[str]) -> None:
        self._path, self._lines = path, lines
        self._header_index, self._separator = _find_header(lines, path)
        self._header: list[str] = []
        self.line_number = self._header_index + 1

    def parse_rows(self) -> Iterator[dict[str, str]]:
        """Each data row's non-empty cells by column name."""
        weight_sizes: list[tuple[int, int]] = []
        for cells in self._read_records():
            row = self._name_cells(cells)
            sizes = self._parse_weight_size(row)
            if sizes is None and _is_header(cells):  # concatenated files repeat the header
                self._set_header(cells)
            elif sizes and _TOTAL_LABEL.fullmatch(cells[0]) and _is_column_total(sizes, weight_sizes):
                logger.warning(
                    "jitgemm: %s, line %d: skipped the total of the rows above", self._path, self.line_number
                )
            elif sizes or (any(cells) and not _is_comment_or_total(cells, self._header)):
                if any(cells[len(self._header) :]):
                    raise ValueError(
                        f"{len(cells)} values for {len(self._header)} columns; write numbers with no commas"
                    )
                yield row
                weight_sizes.append(sizes or (0, 0))

    def _read_records(self) -> Iterator[list[str]]:
        reader = csv.reader(self._lines[self._header_index :], delimiter=self._separator, skipinitialspace=True)
        self._set_header(_normalize_cells(next(reader)))
        self._reject_shapes_in(self._lines[: self._header_index], 1, "precedes the header; move the header above it")
        while True:
            self.line_number = cell_line_number = self._header_index + reader.line_num + 1
            if (record := next(reader, None)) is None:
                return
            for cell in record:
                if "\n" in cell or "\r" in cell:  # an unmatched quote makes the following rows part of one cell
                    reason = f"is inside a quoted cell that begins on line {cell_line_number}; remove the quote"
                    self._reject_shapes_in(cell.splitlines(), cell_line_number, reason)
                    cell_line_number += len(re.findall(r"\r\n?|\n", cell))
            yield _normalize_cells(record)

    def _reject_shapes_in(self, lines: list[str], first_line_number: int, reason: str) -> None:
        for line_number, line in enumerate(lines, first_line_number):
            cells = _normalize_cells(line.replace('"', "").split(self._separator))
            if self._parse_weight_size(self._name_cells(cells)):
                self.line_number = line_number
                raise ValueError(f"this row has a shape but {reason}")

    def _set_header(self, cells: list[str]) -> None:
        cells = [_normalize_column_name(cell.lstrip("# ")) for cell in cells]  # numpy.savetxt writes "# M,N,K"
        if duplicates := [name for name in _COLUMNS if cells.count(name) > 1]:
            raise ValueError(f"the column {duplicates[0].upper()} appears twice")
        # N and K take precedence, so a table that has both ignores the MoE columns.
        has_n_and_k = "n" in cells and "k" in cells
        self._header = ["" if has_n_and_k and name in _MOE_COLUMNS else name for name in cells]

    def _name_cells(self, cells: list[str]) -> dict[str, str]:
        return {name: cell for name, cell in zip(self._header, cells, strict=False) if cell}

    def _parse_weight_size(self, row: dict[str, str]) -> tuple[int, int] | None:
        """The weight's two dimensions, or None unless they and the optional row count are integers."""
        m, n, k = ("token", "inter_dim", "model_dim") if "model_dim" in self._header else ("m", "n", "k")
        try:
            if m in row:
                _parse_size(row, m)
            return _parse_size(row, n), _parse_size(row, k)
        except ValueError:
            return None


def _normalize_cells(record: list[str]) -> list[str]:
    return [cell.strip().strip("'\ufeff").lower() for cell in record]  # concatenated files keep their byte order marks


def _normalize_column_name(cell: str) -> str:
    return cell.replace(" ", "_").replace("-", "_")


def _is_column_total(sizes: tuple[int, int], previous_sizes: list[tuple[int, int]]) -> bool:
    """Whether `sizes` is the sum of the last two or more of `previous_sizes`."""
    n, k = sizes
    for row_count, (previous_n, previous_k) in enumerate(reversed(previous_sizes), 1):
        n, k = n - previous_n, k - previous_k
        if n <= 0:
            return row_count > 1 and n == k == 0
    return False


def _find_header(lines: list[str], path: object) -> tuple[int, str]:
    for index, line in enumerate(lines[:100]):
        for separator in _SEPARATORS:
            names = [cell.strip().strip("\"'").lower() for cell in line.split(separator)]
            # A title such as "M N K of the model" has spaces too.
            if _is_header(names) and (separator != " " or set(names) <= {*_COLUMNS, ""}):
                return index, separator
    raise ValueError(
        f"{path} has no header row with the columns N and K, or model_dim and inter_dim; it must be CSV, saved as UTF-8"
    )


def _is_header(cells: list[str]) -> bool:
    names = set(map(_normalize_column_name, cells))
    return names >= {"n", "k"} or names >= {"model_dim", "inter_dim"}


def _is_comment_or_total(cells: list[str], header: list[str]) -> bool:
    """Whether a row with no valid sizes is a comment or a total. # may also begin a label or a formula error."""
    first_cell = cells[0]
    is_label = header[0] not in _COLUMNS and first_cell[1:].isdecimal()
    is_data = (is_label or _FORMULA_ERROR.fullmatch(first_cell)) and any(cells[1:])
    return bool(first_cell.startswith(("#", "```")) or _TOTAL_LABEL.fullmatch(first_cell)) and not is_data


def _parse_shapes(row: dict[str, str], defaults: dict[str, Any]) -> list[Shape | MoeShape]:
    if "model_dim" not in row and "inter_dim" not in row:
        return [_parse_shape(row, defaults)]
    return [_parse_shape(gemm_row, defaults) for gemm_row in _expand_moe_row(row)]


def _expand_moe_row(row: dict[str, str]) -> list[dict[str, str]]:
    """The two grouped GEMMs of an AITER MoE row. Its inter_dim and expert are already those of one rank."""
    hidden_size, intermediate_size = _parse_size(row, "model_dim"), _parse_size(row, "inter_dim")
    is_gated = row.get("use_g1u1") not in ("0", "0.0", "false")
    common_cells = {"mode": "grouped", "groups": str(_parse_size(row, "expert"))}
    if "weight_layout" in row:
        common_cells["weight_layout"] = row["weight_layout"]
    if "token" in row:
        common_cells["m"] = str(_parse_size(row, "token") * _parse_size(row, "topk"))
    if scales := row.get("scales") or _SCALES_BY_QUANT_TYPE.get(row.get("q_type", "").removeprefix("quanttype.")):
        common_cells["scales"] = scales
    weights = [(intermediate_size * (2 if is_gated else 1), hidden_size), (hidden_size, intermediate_size)]
    return [common_cells | {"n": str(n), "k": str(k)} for n, k in weights]


def _parse_shape(cells: dict[str, str], defaults: dict[str, Any]) -> Shape | MoeShape:
    fields: dict[str, Any] = defaults | {
        name: cells[name] for name in ("scales", "mode", "weight_layout") if name in cells
    }
    if "b" in cells:  # as in AITER's files of batched GEMMs
        fields |= {"mode": "batched", "groups": _parse_size(cells, "b")}
    if "groups" in cells:
        fields["groups"] = _parse_size(cells, "groups")
    for name in ("bias_dtype", "out_dtype"):
        if name in cells:
            fields[name] = cells[name].removeprefix("torch.")
            if fields[name] not in FLOAT_BYTES:
                raise ValueError(f"{name} is {cells[name]!r}; use one of {', '.join(FLOAT_BYTES)}")
    return Shape.from_user_input(
        _parse_size(cells, "m") if "m" in cells else None, _parse_size(cells, "n"), _parse_size(cells, "k"), **fields
    )


def _parse_size(cells: dict[str, str], name: str) -> int:
    if name not in cells:
        raise ValueError(f"{name.upper()} is missing")
    text = cells[name]
    if text.isdecimal():
        return int(text)
    if re.fullmatch(r"\d{1,3}[.,]000", text):
        raise ValueError(f"{name.upper()} is {text!r}, which may be {text[:-4]} or {text[:-4]}000; write digits only")
    if _SCIENTIFIC_NUMBER.fullmatch(text) and (value := Decimal(text)) == int(value):
        if int(value.as_tuple().exponent) > 0:  # a spreadsheet saves 1048576 as 1.05E+06
            raise ValueError(f"{name.upper()} is {text!r}, which may be rounded; write all its digits")
        return int(value)
    if not (match := _INTEGER.fullmatch(text)):
        raise ValueError(f"{name.upper()} is {text!r}; it must be a positive integer")
    return int(re.sub(r"\D", "", match[1]))
