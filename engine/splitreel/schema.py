"""Defines the base classes of all settings, and reads settings from JSON."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from splitreel.errors import CheckpointError

Model = TypeVar("Model", bound=BaseModel)
T = TypeVar("T")

Caseless = Annotated[T, BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)]
# This validator splits a list of numbers that a command line or a form gives as text.
LISTED = BeforeValidator(
    lambda value: re.findall(r"[^][,;\s]+", str(value)) if isinstance(value, str | int | float) else value
)


class Frozen(BaseModel):
    """Settings that cannot be changed, and that refuse unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


def describe(error: ValidationError) -> str:
    """Returns one line that names each field at fault. It leaves out the values, which may be prompts or keys."""
    problems = []
    for problem in error.errors()[:5]:
        field = ".".join(str(part) if str(part).isprintable() else ascii(part) for part in problem["loc"])
        message = "unknown field" if problem["type"] == "extra_forbidden" else problem["msg"]
        message = message.removeprefix("Value error, ")
        problems.append(f"{field[:80]}: {message}" if field else message)
    return "; ".join(problems)


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Returns the pairs as a mapping. A key with two different values is refused, so that neither is lost."""
    result: dict[str, Any] = {}
    for key, value in pairs:
        if result.setdefault(key, value) is not value and result[key] != value:
            raise ValueError(f"{key[:80]!a} is given twice, with different values")
    return result


def read_json(path: Path, model: type[Model]) -> Model:
    try:
        return model.model_validate(json.loads(path.read_bytes(), object_pairs_hook=unique_keys))
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}") from error
    except ValidationError as error:
        raise CheckpointError(f"{path}: {describe(error)}") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error


class ComponentConfig(BaseModel):
    """A component's config.json. Other libraries write these files, so keys that we do not read are kept."""

    model_config = ConfigDict(frozen=True, extra="allow", populate_by_name=True)
    CLASSES: ClassVar[tuple[str, ...]]
    CLASS_KEY: ClassVar[str] = "_class_name"

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_class(cls, config: Any) -> Any:
        if isinstance(config, dict) and (name := config.get(cls.CLASS_KEY, cls.CLASSES[0])) not in cls.CLASSES:
            raise ValueError(f"unknown model class {name!r}: Splitreel runs {', '.join(cls.CLASSES)}")
        return config
