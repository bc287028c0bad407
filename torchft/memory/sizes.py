"""Sizes in bytes, as people read and write them."""

import re

from torchft.errors import UserError

_UNITS = {"MB": 10**6, "GB": 10**9, "TB": 10**12, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def format_size(size: float) -> str:
    unit = next((unit for unit in ("TiB", "GiB") if size >= _UNITS[unit]), "MiB")
    return f"{size / _UNITS[unit]:.1f} {unit}"


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    units = {unit.lower(): factor for unit, factor in _UNITS.items()}
    if match is None or match[2] not in units or float(match[1]) == 0:
        raise UserError(f"{text!r} is not a size: give a positive number and a unit, such as 80GiB or 24GB")
    return int(float(match[1]) * units[match[2]])
