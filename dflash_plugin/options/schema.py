"""`speculator_options`."""

import difflib
from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

MAX_NODES = 255
MAX_HISTORY_TOKENS = 1 << 30
LOOKUP_DEPTH = 15  # `num_speculative_tokens`, with no draft to take it from.

# A description completes "it must be ...".
_Nodes = Annotated[
    int, Field(ge=0, le=MAX_NODES, description=f"a whole number from 0 to {MAX_NODES}")
]
_Window = Annotated[
    int | None, Field(ge=1, le=1 << 25, description=f"a whole number from 1 to {1 << 25}")
]
_HistoryTokens = Annotated[
    int,
    Field(
        ge=0, le=MAX_HISTORY_TOKENS, description=f"a whole number from 0 to {MAX_HISTORY_TOKENS}"
    ),
]
_Probability = Annotated[float, Field(ge=0, le=1, description="a number from 0 to 1")]
_Layout = Annotated[
    Literal["auto", "block", "rows"], Field(description='"auto" or "block" or "rows"')
]
_Route = Annotated[
    Literal["auto", "fused", "split"], Field(description='"auto" or "fused" or "split"')
]


@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid"))
class Options:
    """The defaults give the draft's own chain."""

    block_layout: _Layout = "auto"
    tree_nodes: _Nodes = 0
    lookup: Annotated[bool, Field(description="true or false")] = False
    budget: Annotated[Literal["auto", "fixed"], Field(description='"auto" or "fixed"')] = "fixed"
    p_min: _Probability = 0.0
    n_min: _Nodes = 0
    draft_window: _Window = None
    draft_head: Annotated[
        Literal["full", "shortlist"], Field(description='"full" or "shortlist"')
    ] = "full"
    one_state: Annotated[bool, Field(description="true or false")] = False
    tree_attention: _Route = "auto"
    shared_noise: Annotated[bool, Field(description="true or false")] = False
    history_tokens: _HistoryTokens = 0
    # Not for users: keeps their `num_speculative_tokens` once that has become the node count.
    depth: Annotated[int, Field(ge=0, description="a whole number")] = 0

    @property
    def cuts_proposals(self) -> bool:
        return bool(self.p_min or self.n_min or self.budget == "auto")

    @property
    def builds_trees(self) -> bool:
        """Whether proposals need probabilities. A chain is a tree with one child to a node."""
        return bool(self.tree_nodes or self.lookup or self.cuts_proposals or self.shared_noise)

    def plain(self) -> "Options":
        """With the draft's own chain as the proposal, and the same layout of the cache."""
        return Options(
            block_layout=self.block_layout,
            draft_window=self.draft_window,
            one_state=self.one_state,
            tree_attention=self.tree_attention,
            depth=self.depth,
        )


PLAIN = Options()
FULL = Options(
    tree_nodes=31,
    lookup=True,
    budget="auto",
    draft_head="shortlist",
    one_state=True,
    shared_noise=True,
)


@dataclass(frozen=True, config=ConfigDict(strict=True, extra="forbid"))
class _Given(Options):
    preset: Annotated[Literal["plain", "full"], Field(description='"plain" or "full"')] = "plain"


def is_resolved(options: Mapping[str, Any]) -> bool:
    """Whether these are the engine's own, in full. A copy of its config is checked once more."""
    return options.keys() == {field.name for field in fields(Options)}


def asks_for_lookup(options: Mapping[str, Any] | None) -> bool:
    """In so many words. A default would serve a config whose draft was left out by mistake."""
    given = check_options(options)
    return given.get("lookup", given.get("preset") == "full")


def asks_for_lookup_alone(options: Mapping[str, Any] | None) -> bool:
    """With no `model`, vLLM would otherwise load a draft from the target's `dflash/` folder."""
    return (options or {}).get("lookup") is True


def _explain(error: ValidationError) -> str:
    fault = error.errors()[0]
    key = str(fault["loc"][0])
    known = _Given.__pydantic_fields__  # type: ignore[attr-defined]
    if key in known:
        wanted = known[key].description
        return f"speculator_options: {key} is {fault['input']!r}; it must be {wanted}."
    public = [name for name in known if name != "depth"]
    close = difflib.get_close_matches(key, public, 1)
    fix = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(public)}."
    return f"speculator_options has no option {key!r}. {fix}"


def check_n_min(n_min: int, deepest: int) -> None:
    if n_min > deepest:
        raise ValueError(
            f"speculator_options: n_min is {n_min}, but no proposal is deeper than {deepest}, so "
            f"every one would be dropped. Set it to {deepest} or less."
        )


def check_options(given: Mapping[str, Any] | None) -> dict[str, Any]:
    """The keys that are set. A null leaves an option as the preset has it."""
    given = given or {}
    if "depth" in given and not is_resolved(given):
        raise ValueError(
            "speculator_options has no option 'depth'. Set num_speculative_tokens, beside it."
        )
    known = {field.name for field in fields(_Given)}
    given = {key: x for key, x in given.items() if x is not None or key not in known}
    try:
        options = _Given(**given)
    except ValidationError as error:
        raise ValueError(_explain(error)) from None
    check_n_min(options.n_min, options.tree_nodes or MAX_NODES)
    if options.history_tokens and not given.setdefault("lookup", True):
        raise ValueError(
            f"speculator_options: history_tokens is {options.history_tokens}, but lookup is false, "
            "and only lookup reads the history. Leave out one of them."
        )
    return given
