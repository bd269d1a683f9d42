"""Typed access to a config's keys, with errors that name the file and key."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any, NoReturn

from dflash_plugin.checkpoint.errors import DraftError

REQUIRED: Any = object()


class Fields:
    """Looks a key up in each section in turn. A null counts as absent."""

    def __init__(self, origin: str, *sections: tuple[str, Mapping[str, Any]]) -> None:
        self.origin, self._sections = origin, sections

    @classmethod
    def of(cls, raw: object, origin: str) -> "Fields":
        if not isinstance(raw, dict):
            raise DraftError(f"{origin} holds {reprlib.repr(raw)}; it must hold a JSON object.")
        return cls(origin, ("", raw))

    def then(self, other: "Fields") -> "Fields":
        return Fields(self.origin, *self._sections, *other._sections)

    def _find(self, key: str) -> tuple[str, Any]:
        for prefix, section in self._sections:
            if section.get(key) is not None:
                return prefix + key, section[key]
        return self._sections[0][0] + key, None

    def __contains__(self, key: str) -> bool:
        return self._find(key)[1] is not None

    def items(self) -> dict[str, Any]:
        return {k: v for _, part in self._sections[::-1] for k, v in part.items() if v is not None}

    def refuse(self, key: str, wanted: str) -> NoReturn:
        name, value = self._find(key)
        found = "is missing" if value is None else f"is {reprlib.repr(value)}"
        raise DraftError(f"{self.origin}: {name} {found}; it must be {wanted}.")

    def _get(self, key: str, default: Any, wanted: str, is_valid: Any) -> Any:
        value = self._find(key)[1]
        if value is None and default is not REQUIRED:
            return default
        if value is None or not is_valid(value):
            self.refuse(key, wanted)
        return value

    def integer(self, key: str, low: int, high: int, default: Any = REQUIRED) -> Any:
        wanted = f"a whole number from {low} to {high}"
        return self._get(key, default, wanted, lambda x: type(x) is int and low <= x <= high)

    def integers(self, key: str, low: int, high: int, default: Any = REQUIRED) -> Any:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(
                type(x) is int and low <= x <= high for x in value
            )

        return self._get(key, default, f"a list of whole numbers from {low} to {high}", is_valid)

    def number(self, key: str, default: Any = REQUIRED, above: float = 0) -> Any:
        wanted = "a finite number" + (f" above {above}" if math.isfinite(above) else "")
        return self._get(
            key, default, wanted, lambda x: type(x) in (int, float) and above < x < 1e30
        )

    def flag(self, key: str, default: Any = REQUIRED) -> Any:
        value = self._get(key, default, "true or false", lambda x: x in (True, False))
        return None if value is None else bool(value)

    def text(self, key: str, default: Any = REQUIRED) -> Any:
        return self._get(key, default, "a string", lambda x: isinstance(x, str))

    def texts(self, key: str) -> list[str]:
        def is_valid(value: Any) -> bool:
            return isinstance(value, list) and all(isinstance(x, str) for x in value)

        return self._get(key, [], "a list of strings", is_valid)

    def section(self, key: str, required: bool = False) -> "Fields":
        value = self._get(key, REQUIRED if required else {}, "an object", lambda x: type(x) is dict)
        return Fields(self.origin, (self._find(key)[0] + ".", value))
