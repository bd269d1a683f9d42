"""Looks up vLLM's definitions by dotted name, in a wheel or a folder, without importing it."""

import ast
import re
import zipfile
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import NamedTuple

Function = ast.FunctionDef | ast.AsyncFunctionDef


class SourceError(Exception):
    pass


class Definition(NamedTuple):
    module: str
    name: str  # Dotted, from the module that defines it.
    node: ast.AST  # A module, class, function or assignment, or an import of another package.


def statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Those of one scope, whatever condition they are under."""
    for node in body:
        if isinstance(node, ast.If | ast.Try | ast.With):
            yield from statements([*node.body, *getattr(node, "orelse", [])])
        else:
            yield node


def _targets(node: ast.AST) -> list[ast.expr]:
    if isinstance(node, ast.AnnAssign):
        return [node.target]
    targets = node.targets if isinstance(node, ast.Assign) else []
    return [each for t in targets for each in (t.elts if isinstance(t, ast.Tuple) else [t])]


def defined_names(node: ast.stmt) -> list[str]:
    if isinstance(node, Function | ast.ClassDef):
        return [node.name]
    return [target.id for target in _targets(node) if isinstance(target, ast.Name)]


def imported_names(node: ast.AST, package: str) -> dict[str, str]:
    """The dotted name behind each name that an import binds."""
    if isinstance(node, ast.Import):
        return {alias.asname or alias.name: alias.name for alias in node.names}
    if not isinstance(node, ast.ImportFrom):
        return {}
    module = resolve_name("." * node.level + (node.module or ""), package)
    return {alias.asname or alias.name: f"{module}.{alias.name}" for alias in node.names}


def base_names(cls: ast.ClassDef) -> list[str]:
    return [ast.unparse(b.value if isinstance(b, ast.Subscript) else b) for b in cls.bases]


def _is_overload_or_setter(node: ast.stmt) -> bool:
    decorators = node.decorator_list if isinstance(node, Function) else []
    return any(ast.unparse(each).endswith(("overload", ".setter")) for each in decorators)


class VllmSource:
    def __init__(self, path: Path) -> None:
        """`path` is a wheel, the package's folder, or a folder that holds it."""
        root: Path | zipfile.Path = zipfile.Path(path) if zipfile.is_zipfile(path) else path
        self._package = root / "vllm" if (root / "vllm" / "__init__.py").exists() else root
        if not (self._package / "engine" / "arg_utils.py").exists():
            raise SourceError(f"{path} holds no vLLM. Give a wheel of it, or its source folder.")
        self._module = cache(self._parse)
        self._scope = cache(self._read_scope)
        self._members = cache(self._read_members)

    @classmethod
    def installed(cls) -> "VllmSource":
        spec = find_spec("vllm")
        if spec is None or spec.origin is None:
            raise SourceError("vLLM is not installed.")
        return cls(Path(spec.origin).parent)

    @property
    def version(self) -> str | None:
        """A checkout has none until it is built."""
        file = self._package / "_version.py"
        found = file.exists() and re.search(r"^__version__ = .*'(.+)'", file.read_text(), re.M)
        return found[1] if found else None

    def find(self, name: str) -> Definition | None:
        """It follows imports and base classes."""
        owner_name, _, last = name.rpartition(".")
        if not owner_name:
            return self._module(name) if name == "vllm" else None
        owner = self._module(owner_name) or self.find(owner_name)
        if owner is not None and isinstance(owner.node, ast.ClassDef):
            return owner if last == "__class__" else self._members(owner).get(last)
        if owner is None or not isinstance(owner.node, ast.Module):
            return self._module(name)
        return self._in_module(owner.name, last) or self._module(f"{owner.name}.{last}")

    def classes_of(self, value: Definition) -> list[Definition]:
        """Those that an attribute holds or a function returns, as far as the source says."""
        node = value.node
        if isinstance(node, ast.ClassDef):
            return [value]
        hint = getattr(node, "returns", None) or getattr(node, "annotation", None)
        if hint is None and isinstance(assigned := getattr(node, "value", None), ast.Call):
            hint = assigned.func
        words = re.findall(r"\w+", ast.unparse(hint)) if hint else []
        found = (self._in_module(value.module, word) for word in words)
        return [each for each in found if each and isinstance(each.node, ast.ClassDef)]

    def _parse(self, module: str) -> Definition | None:
        if module.partition(".")[0] != "vllm":
            return None
        parts = module.split(".")[1:]
        for name in ("/".join([*parts, "__init__.py"]), "/".join(parts) + ".py"):
            if (file := self._package / name).exists():
                try:
                    tree = ast.parse(file.read_bytes())
                except SyntaxError as error:
                    raise SourceError(f"This Python cannot parse {file}: {error}") from None
                package = module if name.endswith("__init__.py") else module.rpartition(".")[0]
                return Definition(package, module, tree)
        return None

    def _read_scope(self, module: str) -> dict[str, Definition | str]:
        """A string is the dotted name of what the module imports from vLLM."""
        found = self._module(module)
        assert found is not None and isinstance(found.node, ast.Module)
        scope: dict[str, Definition | str] = {}
        for node in statements(found.node.body):
            for name, origin in imported_names(node, found.module).items():
                outside = Definition(module, origin, node)
                name = origin if name == "*" else name
                scope.setdefault(name, origin if origin.startswith("vllm") else outside)
            for name in [] if _is_overload_or_setter(node) else defined_names(node):
                scope.setdefault(name, Definition(module, f"{module}.{name}", node))
        return scope

    def _in_module(self, module: str, name: str) -> Definition | None:
        found = self._scope(module).get(name)
        if found is None:
            starred = (origin[:-2] for origin in self._scope(module) if origin.endswith(".*"))
            return next(filter(None, (self.find(f"{each}.{name}") for each in starred)), None)
        if found == f"{module}.{name}":  # A package that imports its own module.
            return self._module(found)
        return self.find(found) if isinstance(found, str) else found

    def _read_members(self, cls: Definition) -> dict[str, Definition]:
        assert isinstance(cls.node, ast.ClassDef)
        nodes: dict[str, ast.AST] = {}
        for statement in statements(cls.node.body):
            for name in [] if _is_overload_or_setter(statement) else defined_names(statement):
                nodes.setdefault(name, statement)
        assigned: dict[str, ast.AST] = {}
        for node in ast.walk(cls.node):
            for target in _targets(node):
                if isinstance(target, ast.Attribute) and ast.unparse(target.value) == "self":
                    assigned.setdefault(target.attr, node)
        members = {
            name: Definition(cls.module, f"{cls.name}.{name}", node)
            for name, node in (assigned | nodes).items()
        }
        for name in base_names(cls.node):
            base = self._in_module(cls.module, name)
            if base is not None and base != cls and isinstance(base.node, ast.ClassDef):
                members = self._members(base) | members
        return members
