"""Errors that tell a user what to change, in the spelling of Python or of the command line."""

from typing import NamedTuple


class Option(NamedTuple):
    """An option that a message names, with the value to give it, if any. True marks a switch."""

    name: str
    value: object = None

    def as_keyword(self) -> str:
        if isinstance(self.value, str):
            return f'{self.name}="{self.value}"'
        return f"{self.name}=" if self.value is None else f"{self.name}={self.value}"

    def as_flag(self) -> str:
        flag = "--" + self.name.replace("_", "-")
        return flag if self.value is None or self.value is True else f"{flag} {self.value}"


class UsageError(ValueError):
    """A request that cannot be met. Its arguments are pieces of text and `Option`s, in order."""

    def __init__(self, *parts: str | Option) -> None:
        super().__init__(*parts)

    def __str__(self) -> str:
        return "".join(p.as_keyword() if isinstance(p, Option) else p for p in self.args)

    @property
    def with_flags(self) -> str:
        """The message as the command line prints it."""
        return "".join(p.as_flag() if isinstance(p, Option) else p for p in self.args)

    @property
    def options(self) -> list[Option]:
        return [part for part in self.args if isinstance(part, Option)]


class DataError(UsageError):
    """Data that cannot be used as it is. The message names the cause."""


class RunError(UsageError):
    """A run folder that cannot be used as asked."""


class Notice(UsageError, UserWarning):
    """Not an error, but something that a user must be told, through `warnings.warn`."""
