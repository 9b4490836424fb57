"""What every section of the configuration has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A group of settings. The string under each field is its text in the configuration reference."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        validate_default=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )


def one_or_many(value: object) -> object:
    return [] if value is None else [value] if isinstance(value, str) else value
