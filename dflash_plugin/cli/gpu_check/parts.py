"""What `gpu-check` runs, in order. Each part is a process."""

from typing import Any, NamedTuple

BASELINE = "plain decoding"
_FULL = {"preset": "full", "budget": "fixed"}  # On random weights, `auto` would verify nothing.
# Each one's `speculator_options`. The first two do not use the plugin.
SYSTEMS: dict[str, dict[str, Any] | None] = {
    BASELINE: None,
    "built-in": None,
    "full": _FULL,
    "plain": {"preset": "plain"},
    "full as wide as a chain": _FULL,
    "full on its own budget": {"preset": "full"},
}
# Weights in bfloat16, and a cache.
LEAST_GIBIBYTES = {"qwen3-8b": 30, "qwen3.8-27b": 75, "qwen3.6-35b-a3b": 100}
STEPS = f"{__package__}.steps"


class Part(NamedTuple):
    name: str
    heading: str
    arguments: list[str]  # For `python -m`.


def step_part(deployment: str, system: str, is_quick: bool) -> Part:
    name, arguments = f"{deployment}-{system.replace(' ', '-')}", [STEPS, deployment, system]
    heading = f"Steps at the shapes of {deployment}"
    if is_quick:
        return Part(f"first-{name}", f"{heading}, with no Inductor", [*arguments, "--quick"])
    return Part(name, heading, arguments)


def list_parts(gibibytes: float) -> list[Part]:
    """The first answer the main question: are the kernels right, and what does a tree cost?"""
    fitting = [name for name, least in LEAST_GIBIBYTES.items() if gibibytes >= least]
    return [
        Part("first-kernels", "Kernels against their references", [f"{__package__}.kernels"]),
        *(step_part(name, system, True) for name in fitting[:2] for system in list(SYSTEMS)[:3]),
        Part("attention", "Attention", [f"{__package__}.attention"]),
        Part("recurrent", "Recurrent layers", [f"{__package__}.recurrent"]),
        Part("kernels", "Kernel times", [f"{__package__}.kernels", "--time"]),
        *(step_part(name, system, False) for name in fitting for system in SYSTEMS),
    ]
