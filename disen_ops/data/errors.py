"""The error for data that cannot be used."""


class DataError(ValueError):
    """Data that cannot be used as it is. The message names the cause."""
