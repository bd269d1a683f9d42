"""Compares a vLLM with the record of a tested release."""

import json
from pathlib import Path
from typing import NamedTuple

from packaging.version import Version

from dflash_plugin.porting import fingerprints
from dflash_plugin.porting.uses import Use, find_uses
from dflash_plugin.porting.vllm_source import SourceError, VllmSource

RECORDS = Path(__file__).with_name("records")

Record = dict[str, list[str]]  # A name's signature, and then its body's hash if we rest on that.


class Change(NamedTuple):
    name: str
    what: str
    files: list[str]

    def __str__(self) -> str:
        return f"{self.name} {self.what}; see {', '.join(self.files)}"


def recorded_versions() -> list[str]:
    """Oldest first."""
    return sorted((path.stem for path in RECORDS.glob("*.json")), key=Version)


def read_record(version: str) -> Record:
    if version not in (versions := recorded_versions()):
        raise SourceError(f"There is no record of vLLM {version}. Use {' or '.join(versions)}.")
    return json.loads((RECORDS / f"{version}.json").read_text())


def make_record(source: VllmSource, uses: dict[str, Use]) -> Record:
    record = {}
    for name, use in sorted(uses.items()):
        if found := source.find(name):
            body = [fingerprints.body(found)] if use.body_files else []
            record[name] = [fingerprints.signature(found), *body]
    return record


def write_record(source: VllmSource) -> Path:
    if source.version is None or Version(source.version).is_prerelease:
        raise SourceError(f"This vLLM's version is {source.version}. Record a release's wheel.")
    entries = make_record(source, find_uses(source)).items()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in entries)
    path = RECORDS / f"{Version(source.version).public}.json"
    path.write_text(f"{{\n{lines}\n}}\n")
    return path


def _closest_version(version: str | None) -> str:
    """The newest record that is no newer than `version`, if there is one."""
    versions = recorded_versions()
    earlier = [each for each in versions if version is None or Version(each) <= Version(version)]
    return earlier[-1] if earlier else versions[0]


def _describe_signatures(before: str, after: str) -> str:
    old, new = before.split("; "), after.split("; ")
    differences = [f"-{word}" for word in old if word not in new]
    differences += [f"+{word}" for word in new if word not in old]
    return f"has another signature ({', '.join(differences) or 'in another order'})"


def find_changes(source: VllmSource, against: str | None = None) -> tuple[str, list[Change]]:
    """The version that it was compared with, and what differs."""
    version = against or _closest_version(source.version)
    before, uses = read_record(version), find_uses(source)
    after = make_record(source, uses)
    changes = []
    for name in sorted((before.keys() | after.keys()) & uses.keys()):
        use, old, new = uses[name], before.get(name), after.get(name)
        if new is None:
            what, files = "is gone", use.files
        elif old is None:
            what, files = "is new", use.body_files
        elif old[0] != new[0]:
            what, files = _describe_signatures(old[0], new[0]), use.files
        else:
            what, files = "has another body", use.body_files if old[1:] != new[1:] else set()
        if files:
            changes.append(Change(name, what, sorted(files)))
    return version, changes
