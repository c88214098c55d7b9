"""The errors for invalid arguments."""

from collections.abc import Collection


class MissingOperandError(TypeError):
    """An operand is None. `validate` reports this with a code of its own."""


def check_option(op: str, name: str, value: object, accepted: Collection[str]) -> None:
    """Raises ValueError unless `value` is one of the accepted strings."""
    if not isinstance(value, str) or value not in accepted:
        raise ValueError(
            f"{op}: {name} must be one of {', '.join(map(repr, accepted))}; got {value!r}."
        )
