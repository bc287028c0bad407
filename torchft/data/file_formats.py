"""Reads the rows of a data file, one at a time, each with its line."""

import csv
import datetime
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

from fsspec.compression import compr
from fsspec.utils import infer_compression
from python_calamine import CalamineWorkbook, CellError, SheetVisibleEnum

from torchft.data.percent_cells import percent_cells
from torchft.errors import BadRecordError, DataError

RECORD_LIMIT = 16 * 2**20  # characters
TOO_LARGE = f"a record may have at most {RECORD_LIMIT:,} characters: split it into several"
_NOT_UTF8 = "is not UTF-8 text: save the file as UTF-8"
_DOCUMENT_SIZE = 2 * 2**20
_BLOCK_SIZE = 2**16
_COLUMNS = re.compile(r'\s*{\s*"[^"]*"\s*:\s*[{\[]\s*"')
_BETWEEN_VALUES = re.compile(r"[\s,]*")
# Not .zip, of which fsspec reads the first member and passes over the rest.
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4")
_NOTES_SHEET = re.compile(r"(?i)read ?me|notes|about|info")
# The first row of a table that a spreadsheet has saved as "Text (Tab delimited)".
_TABLE_IN_TEXT = re.compile(
    r"(?i)(?=.*\t)([\w ]*\t)*(prompt|instruction|question|messages|chosen|text)(\t[\w ]*)*\n"
)
# What a spreadsheet saves of a formula that failed.
_FORMULA_ERRORS = {"#N/A", "#NAME?", "#VALUE!", "#REF!", "#DIV/0!", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"}


class Row(NamedTuple):
    number: int
    # The record; or a line of JSON, which is parsed where it is tokenized; or why the row is no record.
    value: Any
    size: int


class _UnreadableError(Exception):
    """The rest of the file cannot be read. The arguments are the line and the cause."""


def format_of(file: Path) -> str | None:
    """The ending that names a file's format, under that of any compression. None if it is not a known one."""
    name = Path(file.name.lower())
    ending = Path(name.stem).suffix if name.suffix in _COMPRESSED else name.suffix
    return ending if ending in _READERS else None


def file_kind(file: Path) -> str:
    if (kind := format_of(file)) is None:
        raise DataError(
            f"cannot tell the format of {file} from its name: it must end in {', '.join(_READERS)}, "
            f"with or without {', '.join(_COMPRESSED)}"
        )
    return kind


def row_noun(file: Path) -> str:
    """What a message calls the number of a row in this file."""
    return "row" if _READERS[file_kind(file)] in (_arrow, _workbook) else "line"


def read_rows(file: Path, raw: IO[bytes]) -> Iterator[Row]:
    """The rows of `file`, which is open as `raw`."""
    try:
        yield from _READERS[file_kind(file)](compr[infer_compression(file.name)](raw, mode="rb"))
    except _UnreadableError as error:
        raise DataError(f"{file}, {row_noun(file)} {error.args[0]}: {error.args[1]}") from None
    except UnicodeDecodeError:
        raise DataError(f"{file} {_NOT_UTF8}") from None
    except Exception as error:  # the errors of the codecs and the readers share no base
        raise DataError(f"cannot read {file}: {error}") from None


def record_of(row: Row) -> Any:
    if isinstance(row.value, BadRecordError):
        raise row.value
    if row.size > RECORD_LIMIT:
        raise BadRecordError(TOO_LARGE)
    if not isinstance(row.value, str):
        return row.value
    try:
        row.value.encode()
        return json.loads(row.value)
    except UnicodeEncodeError:
        raise BadRecordError(f"it {_NOT_UTF8}") from None
    except ValueError as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        spread = row.value.strip() in ("[", "{", "[{")
        hint = ". A file whose records take several lines each must be named .json" if spread else ""
        raise BadRecordError(f"it is not valid JSON ({cause}){hint}") from None


class _Text(io.TextIOWrapper):
    """Every kind of line end reads as \\n, and the file stays open for its owner."""

    def __init__(self, stream: IO[bytes], errors: str = "strict") -> None:
        super().__init__(stream, encoding="utf-8-sig", errors=errors)

    def close(self) -> None:
        pass

    def next_line(self) -> str:
        return self.readline(RECORD_LIMIT + 1)


def _json_lines(stream: IO[bytes]) -> Iterator[Row]:
    text = _Text(stream, errors="surrogateescape")  # so that one line of other bytes is one bad record
    for number, line in enumerate(iter(text.next_line, ""), 1):
        if len(line) > RECORD_LIMIT:
            yield Row(number, BadRecordError(TOO_LARGE), len(line))
            while line and not line.endswith("\n"):
                line = text.next_line()
        elif not line.isspace():
            yield Row(number, line.removeprefix("\ufeff"), len(line))  # joined files have a BOM each


def _json_values(stream: IO[bytes]) -> Iterator[Row]:
    """The items of an array, or values one after another. Only one record is held at a time."""
    text, decoder = _Text(stream), json.JSONDecoder()
    buffer, start, line, in_array = text.read(_BLOCK_SIZE), 0, 1, False
    may_be_table = bool(_COLUMNS.match(buffer))  # the first value, if it is the only one
    while True:
        gap = _BETWEEN_VALUES.match(buffer, start)
        assert gap is not None
        line, start = line + gap[0].count("\n"), gap.end()
        if buffer[start : start + 1] == ("]" if in_array else "["):
            in_array, start = not in_array, start + 1
            continue
        try:
            value, end = decoder.raw_decode(buffer, start)
        except RecursionError:
            raise _UnreadableError(line, "the JSON is nested too deeply") from None
        except json.JSONDecodeError as error:
            held = len(buffer) - start
            # No token spans lines, so that more text cannot fix a fault in a line that has ended.
            more = "" if "\n" in buffer[error.pos :] else text.read(max(_BLOCK_SIZE, held))
            if more and held > RECORD_LIMIT and not may_be_table:
                raise _UnreadableError(line, TOO_LARGE) from None
            if more:
                buffer, start = buffer[start:] + more, 0
                continue
            if held:
                place = line + buffer.count("\n", start, error.pos)
                raise _UnreadableError(place, f"it is not valid JSON ({error.msg})") from None
            if in_array:
                raise _UnreadableError(
                    line, "the JSON array has no closing ]: the file is cut short"
                ) from None
            return
        if may_be_table:
            buffer, may_be_table = buffer + text.read(_BLOCK_SIZE), False
            if not buffer[end:].strip() and (rows := _rows_of_columns(value)):
                yield from rows
                return
        yield Row(line, buffer[start:end], end - start)
        line, start = line + buffer.count("\n", start, end), end


def _rows_of_columns(table: dict[str, Any]) -> Iterator[Row] | None:
    """Each column is a list, or as pandas writes by default, an object from the row's index to its value."""
    columns = {name: dict(enumerate(x)) if isinstance(x, list) else x for name, x in table.items()}
    indexes = [list(cells) if isinstance(cells, dict) else [] for cells in columns.values()]
    if any(index != indexes[0] for index in indexes) or {"role", "from"} & set(indexes[0]):
        return None
    lines = (json.dumps({name: cells[row] for name, cells in columns.items()}) for row in indexes[0])
    return (Row(number, line, len(line)) for number, line in enumerate(lines, 1))


def _table(stream: IO[bytes], separators: str = ",\t;|") -> Iterator[Row]:
    """The separator is the commonest of `separators` in the row that names the columns."""
    lines = _limited_lines(_Text(stream))
    above = []
    for line in lines:
        above.append("\n" if re.fullmatch(r"sep=.\n", line) else line)  # a hint for Excel
        if above[-1].strip(',;|"\t\n '):
            break
    names = re.sub(r'"[^"]*"', "", "".join(above[-1:]))
    separator = max(separators, key=names.count)
    # Spaces at a cell's start are text, unless the column names have them too.
    spaced = 0 < names.count(separator) == names.count(separator + " ")
    csv.field_size_limit(max(csv.field_size_limit(), RECORD_LIMIT))
    reader = csv.reader(
        itertools.chain(above, lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    header: list[str] = []
    number = 1
    try:
        for cells in reader:
            if separator == "\t" and reader.line_num > number and _has_stray_quote(cells, len(header)):
                raise _UnreadableError(
                    number,
                    f'a cell starts with a quote ("), which joins lines {number} to {reader.line_num} into '
                    'one row, though each looks like a row. Quote that cell, and double its own ("")',
                )
            yield from _table_row(header, cells, number, separator)
            number = reader.line_num + 1
    except csv.Error as error:
        quoting = 'a cell with a quote in it must be in quotes, with its own doubled ("")'
        raise _UnreadableError(
            number, TOO_LARGE if "limit" in str(error) else f"{error}: {quoting}"
        ) from None


def _workbook(stream: IO[bytes]) -> Iterator[Row]:
    """A spreadsheet's one sheet, read as the same table is in a .csv file."""
    book = CalamineWorkbook.from_filelike(stream)
    shown = (sheet.name for sheet in book.sheets_metadata if sheet.visible == SheetVisibleEnum.Visible)
    sheets = [
        sheet for name in shown if (sheet := book.get_sheet_by_name(name, load_merged_cells=True)).height
    ]
    if len(sheets) > 1:
        sheets = [sheet for sheet in sheets if not _NOTES_SHEET.fullmatch(sheet.name)] or sheets
    if len(sheets) > 1:
        names = ", ".join(sheet.name for sheet in sheets)
        raise DataError(f"it has several sheets ({names}). Hide or delete all but the one to read")
    for sheet in sheets:
        values: Sequence[Sequence[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
        percents = percent_cells(stream, sheet.name)
        rows = [
            [_cell_text(value, percents.get((row, column))) for column, value in enumerate(cells)]
            for row, cells in enumerate(values)
        ]
        # A cell that is merged over several rows belongs to each, and is stored in the first.
        for (first, column), (last, _) in sheet.merged_cell_ranges or []:
            for cells in rows[first + 1 : last + 1]:
                cells[column : column + 1] = rows[first][column : column + 1]
        # Over a table of several columns, rows of one cell are its title.
        start = next((index for index, cells in enumerate(rows) if sum(map(bool, cells)) > 1), 0)
        header: list[str] = []
        for number, cells in enumerate(rows[start:], start + 1):
            yield from _table_row(header, cells, number)


def _cell_text(value: Any, percent_decimals: int | None) -> str:
    """A cell as a spreadsheet shows it in its general format, or as a percentage with those decimals."""
    match value:
        case CellError():
            return "#N/A"
        case bool():
            return str(value).upper()
        case float() | int() if percent_decimals is not None:
            return f"{100 * value:.{percent_decimals}f}%"
        case float():
            return f"{value:.15g}"  # a spreadsheet holds 15 digits, and whole numbers as floats
        case datetime.datetime() if value.time() == datetime.time():
            return str(value.date())
    return str(value).replace("\r\n", "\n")


def _table_row(header: list[str], cells: list[str], number: int, separator: str = ",") -> Iterator[Row]:
    """The record in a row, if it has one. The first row that is not blank fills the empty `header`."""
    if cells == header or not any(map(str.strip, cells)):
        return
    if header:
        yield Row(number, _table_record(header, cells, separator), sum(map(len, cells)))
    else:
        header += _checked_header(cells, number)


def _has_stray_quote(cells: list[str], columns: int) -> bool:
    """Many programs write tab-separated files without quoting, where a quote is just text."""
    rows = [line.split("\t") for line in "\t".join(cells).split("\n")]
    return columns > 1 and all(len(row) == columns and row[0].strip() for row in rows)


def _limited_lines(text: _Text) -> Iterator[str]:
    for number, line in enumerate(iter(text.next_line, ""), 1):
        if len(line) > RECORD_LIMIT:
            raise _UnreadableError(number, TOO_LARGE)
        yield line


def _checked_header(cells: list[str], number: int) -> list[str]:
    names = [cell.strip().lower() for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        raise _UnreadableError(number, "two columns have the same name: the first row must name each once")
    return cells


def _table_record(header: list[str], cells: list[str], separator: str) -> dict[str, str] | BadRecordError:
    named = max(index for index, name in enumerate(header, 1) if name.strip())
    if len(cells) < named or any(map(str.strip, cells[named:])):
        return BadRecordError(
            f"it has {len(cells)} cells, and the first row has {named}. The first row must name the columns, "
            f"and a cell with {separator!r} or a line break in it must be in quotes"
        )
    named_cells = zip(header, cells, strict=False)
    return {name: cell for name, cell in named_cells if name.strip() and cell not in _FORMULA_ERRORS}


def _arrow(stream: IO[bytes]) -> Iterator[Row]:
    """Parquet, and Arrow's own two formats, of which `datasets` writes the stream and pandas the file."""
    try:
        from pyarrow import ipc, parquet
    except ImportError:
        raise DataError("reading Parquet and Arrow files needs pyarrow: pip install pyarrow") from None
    magic = stream.read(6)
    stream.seek(0)
    if magic.startswith(b"PAR1"):
        batches = parquet.ParquetFile(stream).iter_batches(batch_size=256)
    elif magic == b"ARROW1":
        reader = ipc.open_file(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        batches = ipc.open_stream(stream)
    number = 0
    for batch in batches:
        columns = [(field.name, field.type) for field in batch.schema if not field.name.startswith("__index")]
        for start in range(0, len(batch), 256):
            for record in batch.slice(start, 256).to_pylist():
                number += 1
                plain = {name: _from_arrow(record[name], kind) for name, kind in columns}
                line = json.dumps(plain, ensure_ascii=False, default=str)
                yield Row(number, line.encode(errors="backslashreplace").decode(), len(line))


def _from_arrow(value: Any, kind: Any) -> Any:
    """An Arrow value of type `kind`, as the JSON that it was made from."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, bytes):
        # Bytes that are no text, such as an image's, are refused if a record's reader uses them.
        return value.decode(errors="surrogateescape")
    if isinstance(
        value, dict
    ):  # a struct has every key that any row has, which a template would write as null
        return {f.name: _from_arrow(value[f.name], f.type) for f in kind if value[f.name] is not None}
    if hasattr(kind, "item_type"):  # a map
        return {key: _from_arrow(item, kind.item_type) for key, item in value}
    return [_from_arrow(item, kind.value_type) for item in value] if isinstance(value, list) else value


def _plain_text(stream: IO[bytes]) -> Iterator[Row]:
    """The file is one document; a very long one is several, each ending at a line's end."""
    text, number = _Text(stream), 1
    while document := text.read(_DOCUMENT_SIZE) + text.readline(_DOCUMENT_SIZE):
        yield Row(number, {"text": document}, len(document))
        number += document.count("\n")


def _text_file(stream: IO[bytes]) -> Iterator[Row]:
    for row in _plain_text(stream):
        if row.number == 1 and _TABLE_IN_TEXT.match(row.value["text"][:_BLOCK_SIZE]):
            raise _UnreadableError(
                1,
                "it names the columns of a table. To read the rows as records, end the file's name in .tsv. "
                "To learn it as one text, end it in .md",
            )
        yield row


_READERS: dict[str, Callable[[IO[bytes]], Iterator[Row]]] = {
    ".jsonl": _json_lines,
    ".ndjson": _json_lines,
    ".json": _json_values,
    ".csv": _table,
    ".tsv": partial(_table, separators="\t,;|"),
    ".xlsx": _workbook,
    ".xls": _workbook,
    ".parquet": _arrow,
    ".arrow": _arrow,
    ".feather": _arrow,
    ".txt": _text_file,
    ".md": _plain_text,
}
