"""Finds, in our own source, each name of vLLM's that a file rests on."""

import ast
import re
import tomllib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from dflash_plugin.porting.vllm_source import VllmSource, base_names, defined_names, imported_names

_ROOT = Path(__file__).parents[2]
_MIRRORED = Path(__file__).with_name("mirrored.toml")
_DOTTED_NAME = re.compile(r"vllm(\.\w+){2,}")
_TAKE_ATTRIBUTE_NAMES = ("getattr", "hasattr")
_TAKE_ATTRIBUTE_KEYWORDS = ("set_fields", "replace")


@dataclass
class Use:
    files: set[str] = field(default_factory=set)  # They rest on its name and its signature.
    body_files: set[str] = field(default_factory=set)  # These override, patch or mirror it.


class _OurFile:
    def __init__(self, path: Path) -> None:
        self.name = path.relative_to(_ROOT).as_posix()
        self.module = self.name.removesuffix(".py").replace("/", ".")
        self._tree = ast.parse(path.read_bytes())
        self._nodes = list(ast.walk(self._tree))
        self.classes = [node for node in self._nodes if isinstance(node, ast.ClassDef)]

    @cached_property
    def names(self) -> dict[str, str]:
        """The dotted name behind each import and class."""
        imports = (imported_names(node, "").items() for node in self._nodes)
        own = {cls.name: f"{self.module}.{cls.name}" for cls in self.classes}
        return {name: origin for pairs in imports for name, origin in pairs} | own

    def attributes(self) -> Iterator[str]:
        for node in self._nodes:
            if isinstance(node, ast.Attribute):
                yield node.attr
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                if node.func.id in _TAKE_ATTRIBUTE_NAMES and isinstance(node.args[1], ast.Constant):
                    yield str(node.args[1].value)
                elif node.func.id in _TAKE_ATTRIBUTE_KEYWORDS:
                    yield from (keyword.arg for keyword in node.keywords if keyword.arg)

    def dotted_strings(self) -> Iterator[str]:
        """The targets of patches and the kernels that we stand in for. A prefix ends in a dot."""
        constants: dict[str, str] = {}

        def fold(node: ast.AST) -> str:
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
                return fold(node.left) + fold(node.right)
            if isinstance(node, ast.Name):
                return constants.get(node.id, "?")
            return str(node.value) if isinstance(node, ast.Constant) else "?"

        for node in self._tree.body:
            if isinstance(node, ast.Assign):
                values = node.value.elts if isinstance(node.value, ast.Tuple) else [node.value]
                constants.update(zip(defined_names(node), map(fold, values), strict=False))
        yield from filter(_DOTTED_NAME.fullmatch, map(fold, self._nodes))


def _our_files() -> list[_OurFile]:
    is_checkout = (_ROOT / "pyproject.toml").exists()
    folders = ["dflash_plugin", "benchmarks"] if is_checkout else ["dflash_plugin"]
    paths = (path for folder in folders for path in sorted((_ROOT / folder).rglob("*.py")))
    return [_OurFile(path) for path in paths if path.parent != _MIRRORED.parent]


class _OurClasses:
    def __init__(self, files: list[_OurFile]) -> None:
        self.by_name = {f.names[cls.name]: (f, cls) for f in files for cls in f.classes}

    def ancestry(self, name: str) -> list[str]:
        """The class, our own bases of it, and the first of vLLM's on each line."""
        if name not in self.by_name:
            return [name] if name.startswith("vllm.") else []
        file, cls = self.by_name[name]
        bases = (file.names.get(base, "") for base in base_names(cls))
        return [name, *(each for base in bases for each in self.ancestry(base))]

    def overrides(self) -> Iterator[tuple[str, str]]:
        """Each member that would override one of vLLM's of its name, and our file."""
        for name in self.by_name:
            ancestry = self.ancestry(name)
            theirs = [each for each in ancestry if each not in self.by_name]
            for file, cls in (self.by_name[each] for each in ancestry if each in self.by_name):
                for member in (name for node in cls.body for name in defined_names(node)):
                    yield from ((f"{base}.{member}", file.name) for base in theirs)


def _reachable(source: VllmSource, roots: set[str], attributes: set[str]) -> Iterator[str]:
    """Each of `attributes` on every class and module that such attributes lead to from `roots`."""
    pending, seen = sorted(roots), set()
    while pending:
        if (name := pending.pop()) in seen:
            continue
        seen.add(name)
        if (found := source.find(name)) is None:
            continue
        if not isinstance(found.node, ast.ClassDef | ast.Module):
            pending += [cls.name for cls in source.classes_of(found)]
            continue
        members = [f"{name}.{attribute}" for attribute in attributes - {"__class__"}]
        yield from members
        if isinstance(found.node, ast.ClassDef):
            pending += members


def find_uses(source: VllmSource) -> dict[str, Use]:
    """It includes names that `source` lacks, since another version may have had them."""
    uses: dict[str, Use] = defaultdict(Use)
    files = _our_files()
    classes = _OurClasses(files)
    for file in files:
        named = (each for name in file.names.values() for each in classes.ancestry(name))
        roots = {name for name in named if name.startswith("vllm.")}
        imported = {name for name in file.names.values() if name.startswith("vllm.")}
        constructors = {f"{name}.__init__" for name in imported}
        for name in (*imported, *constructors, *_reachable(source, roots, set(file.attributes()))):
            uses[name].files.add(file.name)

    whole = list(classes.overrides())
    for file in files:
        for name in file.dotted_strings():
            uses[name].files.add(file.name)
            if not name.rpartition(".")[2][0].isupper():  # A class is only named, never patched.
                whole.append((name, file.name))
    for file_name, names in tomllib.loads(_MIRRORED.read_text()).items():
        whole += [(name, file_name) for name in names]
    for name, file_name in whole:
        uses[name].files.add(file_name)
        uses[name].body_files.add(file_name)
    return uses
