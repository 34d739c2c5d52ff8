"""Validation of plain dicts against config models, with errors that name the dotted key."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from cdssl_plugin.config.schema import Config
from cdssl_plugin.errors import UserError, format_list, format_unknown_name

# pydantic appends the union member that it tried to an error's location.
_UNION_MEMBER_SUFFIX = re.compile(r"\.(constrained-|\w+\[).*")


def _iterate_keys(model: type[BaseModel], prefix: str) -> Iterator[str]:
    """Yield the dotted keys of `model` and its nested models. A list is represented by index 0."""
    for name, field in model.model_fields.items():
        yield prefix + name
        for candidate in (field.annotation, *get_args(field.annotation)):
            if not isinstance(candidate, type) or get_args(candidate):
                continue
            if issubclass(candidate, BaseModel):
                index = "" if candidate is field.annotation else "0."
                yield from _iterate_keys(candidate, f"{prefix}{name}.{index}")


def _format_error(error: ErrorDetails, valid_keys: list[str], prefix: str) -> tuple[str, str]:
    """Return the dotted key that a pydantic `error` refers to, and a message for the user."""
    location = [str(part) for part in error["loc"]]
    key = prefix + ".".join(location)
    if error["type"] == "extra_forbidden":
        # Prefer a key with the same name in another section over a similar name.
        same_name_keys = [valid for valid in valid_keys if valid.endswith(f".{location[-1]}")]
        return key, format_unknown_name("key", key, same_name_keys or valid_keys)
    if error["type"] == "missing" or error["input"] is None:
        return key, f"{key} is required"
    key = _UNION_MEMBER_SUFFIX.sub("", key)
    if error["type"] == "value_error":
        return key, f"{key.rstrip('.') or 'config'}: {error['ctx']['error']}"
    if error["type"] == "literal_error" and isinstance(error["input"], str):
        choices = error["ctx"]["expected"].replace(" or ", ", ").replace("'", "")
        message = format_unknown_name("value", error["input"], choices.split(", "))
        return key, f"{key}: {message} ({choices})"
    return key, f"{key}: {error['msg'].lower()}, got {error['input']!r}"


def validate_model[Model: BaseModel](
    model: type[Model],
    values: Mapping[str, Any],
    prefix: str = "",
    extra_keys: Sequence[str] = (),
) -> Model:
    """Validate `values` against `model`.

    Args:
        model: The pydantic model to instantiate.
        values: Nested field values.
        prefix: The dotted path of `values` in the full config, such as "method_kwargs.".
        extra_keys: Keys outside `model` that may be suggested for an unknown key.

    Raises:
        UserError: With one line for each invalid key.
    """
    try:
        return model.model_validate(values)
    except ValidationError as validation_error:
        valid_keys = [*_iterate_keys(model, prefix), *extra_keys]
        messages_by_key: dict[str, str] = {}
        for error in validation_error.errors():
            key, message = _format_error(error, valid_keys, prefix)
            messages_by_key.setdefault(key, message)
        messages = list(messages_by_key.values())
        if len(messages) == 1:
            raise UserError(messages[0]) from None
        raise UserError(f"invalid config:{format_list(messages)}") from None


def get_config_keys() -> tuple[str, ...]:
    """Return every dotted key of a pretraining config, except those inside `method_kwargs`."""
    return tuple(_iterate_keys(Config, ""))


def validate_config(values: Mapping[str, Any]) -> Config:
    """Validate a pretraining config. `method_kwargs` is validated later, by the method."""
    return validate_model(Config, values, extra_keys=["backbone.kwargs.pretrained"])
