"""The values of a recipe's options."""

import re

from mxlab.errors import InputError, unknown


def given(name: str, value: str | None) -> str:
    if value is None:
        raise InputError(f"{name} needs a value, as in {name}=...")
    return value


def flag(name: str, value: str | None) -> bool:
    if value is not None:
        raise InputError(f"{name} is a flag and takes no value")
    return True


def count(name: str, value: str | None) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text := given(name, value)):
        raise InputError(f"{name}={value} is not a whole number")
    return int(text)


def choice(name: str, value: str | None, *choices: str) -> str:
    if (text := given(name, value)) not in choices:
        raise unknown(f"value of {name}", value, choices)
    return text
