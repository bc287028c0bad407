"""Finds the cells that an .xlsx file shows as percentages.

A spreadsheet stores a typed 25% as 0.25 with a format, and the reader of values does not give formats.
"""

import re
from pathlib import PurePosixPath
from typing import IO
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

_BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"}
_LITERAL = re.compile(r'"[^"]*"|[\\_*].')  # a % in one of these does not multiply by 100
_PERCENT = re.compile(r"(?:\.(0*)#*)?\s*%")


def percent_cells(stream: IO[bytes], sheet_name: str) -> dict[tuple[int, int], int]:
    """Return the percentage cells of a sheet: by (row, column) from 0, the decimals that each shows."""
    if not is_zipfile(stream):  # the older .xls
        return {}
    with ZipFile(stream) as book:
        if not (styles := _percent_styles(book)):
            return {}
        cells = {}
        with book.open(_sheet_file(book, sheet_name)) as sheet:
            for _, element in ElementTree.iterparse(sheet):
                if element.tag.endswith("}c") and element.get("s") in styles:
                    cells[_position(element.attrib["r"])] = styles[element.attrib["s"]]
                element.clear()
        return cells


def _percent_styles(book: ZipFile) -> dict[str, int]:
    """Return the decimals of each style that is a percentage, by the number with which cells name it."""
    if "xl/styles.xml" not in book.namelist():
        return {}
    root = ElementTree.fromstring(book.read("xl/styles.xml"))
    formats = _BUILT_IN_FORMATS | {
        each.attrib["numFmtId"]: each.attrib["formatCode"] for each in root.iterfind("{*}numFmts/{*}numFmt")
    }
    styles = {}
    for number, style in enumerate(root.iterfind("{*}cellXfs/{*}xf")):
        if found := _PERCENT.search(_LITERAL.sub("", formats.get(style.get("numFmtId", ""), ""))):
            styles[str(number)] = len(found[1] or "")
    return styles


def _sheet_file(book: ZipFile, name: str) -> str:
    """Return the name, inside a workbook's zip archive, of the XML file that holds the sheet `name`."""
    sheets = ElementTree.fromstring(book.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet")
    sheet = next(each for each in sheets if each.get("name") == name)
    link = next(value for key, value in sheet.items() if key.endswith("}id"))
    links = ElementTree.fromstring(book.read("xl/_rels/workbook.xml.rels"))
    target = next(each.attrib["Target"] for each in links if each.get("Id") == link)
    return str(PurePosixPath("/xl", target)).removeprefix("/")


def _position(reference: str) -> tuple[int, int]:
    """Return the row and the column, from 0, of a cell reference such as AB12."""
    letters = reference.rstrip("0123456789")
    column = 0
    for letter in letters:
        column = 26 * column + ord(letter) - ord("A") + 1
    return int(reference.removeprefix(letters)) - 1, column - 1
