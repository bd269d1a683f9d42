"""Names and counts the records that a command leaves out."""

import sys


class SkippedRecords:
    def __init__(self, is_quiet: bool = False) -> None:
        self.reasons: dict[str, str] = {}  # By a record's place.
        self._is_quiet = is_quiet

    def add(self, place: str, reason: str) -> None:
        if place not in self.reasons:
            self.reasons[place] = reason = " ".join(reason.split())[:400]
            self.tell(f"Skipping {place}: {reason}")

    def tell(self, line: str) -> None:
        if not self._is_quiet:
            print(line, file=sys.stderr, flush=True)

    def tell_count(self) -> None:
        if self.reasons:
            self.tell(f"Skipped {len(self.reasons)} of the records. Each is named above.")
