"""`speculator_options`."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

MAX_NODES = 255


@dataclass(frozen=True)
class Options:
    """The defaults are plain DFlash."""

    block_layout: str = "auto"
    tree_nodes: int = 0
    lookup: bool = False
    budget: str = "fixed"
    p_min: float = 0.0
    n_min: int = 0
    draft_window: int | None = None
    draft_head: str = "full"
    # Not for users: keeps their `num_speculative_tokens` once that has become the node count.
    depth: int = 0

    @property
    def builds_trees(self) -> bool:
        """Whether proposals need probabilities. A chain is a tree with one child to a node."""
        return bool(
            self.tree_nodes or self.lookup or self.p_min or self.n_min or self.budget == "auto"
        )

    def plain(self) -> "Options":
        return Options(self.block_layout, draft_window=self.draft_window, depth=self.depth)


PLAIN = Options()
FULL = Options(tree_nodes=31, lookup=True, budget="auto", draft_head="shortlist")

_Rule = tuple[str, Callable[[Any], bool]]


def _choice(*values: str) -> _Rule:
    return " or ".join(f'"{value}"' for value in values), lambda x: x in values


def _whole(low: int, high: int) -> _Rule:
    return f"a whole number from {low} to {high}", lambda x: type(x) is int and low <= x <= high


_RULES: dict[str, _Rule] = {
    "preset": _choice("plain", "full"),
    "block_layout": _choice("auto", "block", "rows"),
    "tree_nodes": _whole(0, MAX_NODES),
    "lookup": ("true or false", lambda x: type(x) is bool),
    "budget": _choice("auto", "fixed"),
    "p_min": ("a number from 0 to 1", lambda x: type(x) in (int, float) and 0 <= x <= 1),
    "n_min": _whole(0, MAX_NODES),
    "draft_window": _whole(1, 1 << 25),
    "draft_head": _choice("full", "shortlist"),
    "depth": _whole(1, MAX_NODES),
}


def check_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The keys that are set. A null leaves an option as the preset has it."""
    public = [key for key in _RULES if key != "depth"]
    for key, value in (given or {}).items():
        if key not in _RULES:
            close = difflib.get_close_matches(str(key), public, 1)
            fix = (
                f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(public)}."
            )
            raise ValueError(f"speculator_options has no option {key!r}. {fix}")
        wanted, is_valid = _RULES[key]
        if value is not None and not is_valid(value):
            raise ValueError(f"speculator_options: {key} is {value!r}; it must be {wanted}.")
    return {key: value for key, value in (given or {}).items() if value is not None}
