"""Validates a section of a config with pydantic, with errors that name the file and key."""

import reprlib
from typing import Annotated, Any, NoReturn, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from dflash_plugin.checkpoint.errors import DraftError

Dimension = Annotated[int, Field(strict=True, ge=1, le=1 << 20)]
LayerCount = Annotated[int, Field(strict=True, ge=1, le=1024)]
TokenCount = Annotated[int, Field(strict=True, ge=1, le=1 << 23)]
PositionCount = Annotated[int, Field(ge=1, le=1 << 40)]
Positive = Annotated[float, Field(gt=0, lt=1e30)]
NonNegative = Annotated[float, Field(ge=0, lt=1e30)]


def refuse(origin: str, key: str, value: object, wanted: str) -> NoReturn:
    found = "is missing" if value is None else f"is {reprlib.repr(value)}"
    raise DraftError(f"{origin}: {key} {found}; it must be {wanted}.")


class Section(BaseModel):
    """A null counts as absent. Keys that no field reads are kept in `other_keys`."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        return {key: value for key, value in raw.items() if value is not None}

    @classmethod
    def read(cls, raw: object, origin: str, prefix: str = "") -> Self:
        """`prefix` is the section's place in the file, as in "rope_scaling."."""
        if not isinstance(raw, dict):
            raise DraftError(f"{origin} holds {reprlib.repr(raw)}; it must hold a JSON object.")
        try:
            return cls.model_validate(raw)
        except ValidationError as error:
            fault = error.errors()[0]
        key = prefix + ".".join(map(str, fault["loc"]))
        if fault["type"] == "missing":
            refuse(origin, key, None, "set as it was in training")
        if fault["type"] in ("model_type", "dict_type"):
            refuse(origin, key, fault["input"], "an object")
        refuse(origin, key, fault["input"], fault["msg"].removeprefix("Input should be "))

    @property
    def other_keys(self) -> dict[str, Any]:
        return self.model_extra or {}
