"""The base class of everything that a config can set, with its error messages."""

import difflib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import PydanticCustomError


class Settings(BaseModel):
    """A frozen pydantic model that refuses unknown keys. The string under a field documents it."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        populate_by_name=True,
        hide_input_in_errors=True,  # a URI can hold a password
        use_attribute_docstrings=True,
    )

    @model_validator(mode="wrap")
    @classmethod
    def _strictly(cls, data: Any, validate: Callable[[Any], Any]) -> Any:
        given = data if isinstance(data, dict) else {}
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in given:
            if key not in keys and key not in cls.model_fields:
                reject(unknown("key", key, keys), at=(str(key),))
        settings = validate(data)
        for key, value in given.items():
            if isinstance(value, bool) and type(getattr(settings, key, None)) in (int, float):
                reject(f"expected a number, not {str(value).lower()}", at=(key,))
        return settings


def unknown(what: str, name: object, known: Iterable[str]) -> str:
    known = list(known)
    near = difflib.get_close_matches(str(name).lower(), known, n=1)
    if near:
        return f"unknown {what} '{name}'; did you mean '{near[0]}'?"
    return f"unknown {what} '{name}'; " + (
        f"choose from {', '.join(known)}" if known else "there is nothing to set here"
    )


def reject(message: str, at: tuple[str | int, ...] = ()) -> NoReturn:
    """Fails validation at `at`, below the value being validated."""
    error = PydanticCustomError("autopilot", "{message}", {"message": message})
    raise ValidationError.from_exception_data("config", [{"type": error, "loc": at, "input": None}])


def validate_under(key: str, cls: type[Any], data: Any) -> Any:
    """`cls.model_validate(data)`, with errors located under `key`."""
    try:
        return cls.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        reject(first["msg"], at=(key, *first["loc"]))
