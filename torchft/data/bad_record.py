"""The one error that data.bad_records = "skip" passes over."""

from torchft.errors import DataError


class BadRecordError(DataError):
    """One record cannot be used. The message is the cause; whoever read the record adds its place."""
