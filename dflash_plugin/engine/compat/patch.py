"""Assignments into vLLM. A bare one would do nothing, in silence, once vLLM renames its target."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from pkgutil import resolve_name
from typing import Any

_Kind = inspect.Parameter
_POSITIONAL = (_Kind.POSITIONAL_ONLY, _Kind.POSITIONAL_OR_KEYWORD)
_VARIADIC = (_Kind.VAR_POSITIONAL, _Kind.VAR_KEYWORD)
_rollbacks: list[ExitStack] = []  # One for each open `all_or_none`.


class PatchError(RuntimeError):
    def __init__(self, target: str, fault: str) -> None:
        super().__init__(
            f"dflash-plugin cannot change {target} in this vLLM: {fault}. "
            "Run `dflash-plugin doctor`, which names the versions that are tested."
        )


@dataclass(frozen=True)
class Patch:
    """One change to a module, a class or an object of vLLM's.

    Write `target` as a literal, since `dflash_plugin.porting` finds it in the source. For an
    object's attribute, name the class that defines it, and give the object as `on`.
    """

    target: str
    cause: str
    until: str  # The change in vLLM that would end it.

    @property
    def _name(self) -> str:
        return self.target.rpartition(".")[2]

    def _owner(self, on: object | None) -> Any:
        try:
            owner = resolve_name(self.target.rpartition(".")[0]) if on is None else on
        except (ImportError, AttributeError) as error:
            raise PatchError(self.target, str(error)) from error
        if not hasattr(owner, self._name):
            raise PatchError(self.target, "it is gone")
        return owner

    def exists(self) -> bool:
        """For a target that only some of the tested versions have."""
        try:
            self._owner(None)
        except PatchError:
            return False
        return True

    def replace(self, value: object, on: object | None = None) -> Any:
        """Returns what was there."""
        owner = self._owner(on)
        original = getattr(owner, self._name)
        if _rollbacks:
            _rollbacks[-1].callback(_restorer(owner, self._name))
        setattr(owner, self._name, value)
        return original

    def remove(self, on: object) -> None:
        """The object has its class's method again."""
        vars(self._owner(on)).pop(self._name, None)

    def annotate(self, annotation: object, on: type) -> None:
        """Gives a record's field another type."""
        if self._name not in on.__annotations__:
            raise PatchError(self.target, "it is gone")
        on.__annotations__[self._name] = annotation

    def wrap(self, wrapper: Callable[..., Any], on: object | None = None) -> None:
        """For a module's function or a class's method, once. It may be used as a decorator.

        `wrapper` takes the original function, and then that function's arguments.
        """
        owner = self._owner(on)
        member = inspect.getattr_static(owner, self._name)
        original = getattr(member, "__func__", member)
        if self._name in vars(owner) and getattr(original, "dflash_patch", None) == self:
            raise PatchError(self.target, "it has been changed already")
        is_method = inspect.isclass(owner) and not isinstance(member, staticmethod)
        if fault := find_refused_call(partial(wrapper, original), original, is_method):
            raise PatchError(self.target, f"its signature has changed, and ours {fault}")

        @wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs)

        patched.dflash_patch = self  # type: ignore[attr-defined]
        is_decorated = isinstance(member, classmethod | staticmethod)
        self.replace(type(member)(patched) if is_decorated else patched, owner)


def _restorer(owner: object, name: str) -> Callable[[], None]:
    if name in vars(owner):
        return partial(setattr, owner, name, vars(owner)[name])
    return partial(delattr, owner, name)


@contextmanager
def all_or_none() -> Iterator[None]:
    """After an error in the block, its patches are taken back."""
    with ExitStack() as rollback:
        _rollbacks.append(rollback)
        try:
            yield
        finally:
            _rollbacks.pop()
        rollback.pop_all()


def set_fields(record: object, **values: object) -> None:
    """For vLLM's configs and per-step records, which it expects a plugin to fill in."""
    for name, value in values.items():
        if not hasattr(record, name):
            raise PatchError(f"{type(record).__name__}.{name}", "it is gone")
        setattr(record, name, value)


def add_fields(record: object, **values: object) -> None:
    """Values of our own, which one of vLLM's records carries to other code of ours."""
    for name, value in values.items():
        if hasattr(record, name):
            raise PatchError(f"{type(record).__name__}.{name}", "vLLM now uses that name")
        setattr(record, name, value)


def find_refused_call(
    ours: Callable[..., Any], theirs: Callable[..., Any], is_method: bool
) -> str | None:
    """How `ours` would refuse or misread some call that `theirs` takes, if it would."""
    own, original = (
        list(inspect.signature(function).parameters.values())[int(is_method) :]
        for function in (ours, theirs)
    )
    kinds = {parameter.kind for parameter in own}
    by_name = {p.name: p for p in own if p.kind not in _VARIADIC}
    positional = [p.name for p in own if p.kind in _POSITIONAL]
    for index, parameter in enumerate(original):
        name = parameter.name
        if parameter.kind in _VARIADIC:
            if parameter.kind not in kinds:
                return f"does not take *{name}"
            continue
        if parameter.kind in _POSITIONAL:
            if index < len(positional) and positional[index] != name:
                return f"takes {positional[index]} in the place of {name}"
            if index >= len(positional) and (_Kind.VAR_POSITIONAL not in kinds or name in by_name):
                return f"does not take {name} by position"
        if name not in by_name and _Kind.VAR_KEYWORD not in kinds:
            return f"does not take {name}"

    always_given = {p.name for p in original if p.default is p.empty}
    for name, parameter in by_name.items():
        if parameter.default is parameter.empty and name not in always_given:
            return f"needs {name}"
    return None
