"""Sizes written as text, such as "8GiB"."""

from . import _calls
from ._errors import InvalidArgumentError


def parse_option(text: str, name: str) -> int:
    try:
        return _calls.parse_size(text)
    except InvalidArgumentError as cause:
        raise InvalidArgumentError(f"{name}: {cause}") from None
