"""What a run is asked to do. Each field is a flag of `dflash-plugin distill`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Messages = list[dict[str, Any]]  # A conversation, in OpenAI's form.


@dataclass(frozen=True)
class Settings:
    target: str
    out: Path
    dataset_path: list[Path] | None = None
    overwrite: bool = False
    work_dir: Path | None = None
    time_limit: float | None = None  # Minutes.
    seed: int = 0

    revision: str | None = None
    trust_remote_code: bool = False
    device: str = "auto"
    dtype: str = "auto"

    num_prompts: int | None = None
    output_len: int = 512
    max_model_len: int = 4096
    skip_overlong: bool = True
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    max_num_seqs: int = 64
    cache_gb: float = 16

    init: str | None = None
    kind: str | None = None
    draft_config: dict[str, Any] = field(default_factory=dict)
    steps: int | None = None
    batch_size: int = 4
    anchors: int = 48
    learning_rate: float | None = None
    save_every: float = 60  # Seconds.

    @property
    def hub(self) -> dict[str, Any]:
        return {"revision": self.revision, "trust_remote_code": self.trust_remote_code}

    def chosen(self, *names: str) -> dict[str, Any]:
        return {"--" + name.replace("_", "-"): getattr(self, name) for name in names}


class Conversations(NamedTuple):
    requests: Iterable[tuple[str, dict[str, Any]]]  # Each with its file and line.
    skip: Callable[[str, str], None]  # Takes that place, and the reason.
