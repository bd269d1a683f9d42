"""Which class serves a draft: ours, one of vLLM's, or none."""

from dflash_plugin.checkpoint.errors import OtherMethod
from dflash_plugin.checkpoint.schema import Identity

DFLASH, DFLASH2 = "DFlashDraftModel", "DFlash2DraftModel"
MUSE_GLIMMER = "MuseGlimmerAssistantModel"
# vLLM's own DFlash under another name, so with the same keys and tensors.
BUILTIN_ALIASES = {
    MUSE_GLIMMER: DFLASH,
    f"DFlash{MUSE_GLIMMER}": DFLASH,
    f"{DFLASH}BuiltIn": DFLASH,
    f"{DFLASH2}BuiltIn": DFLASH2,
}
# vLLM serves these too as method "dflash". They have keys and tensors of their own.
RELATIVES = (
    "DFlash2BeamDraftModel",
    "DFlash2RicursiveDraftModel",
    "DFlashLagunaForCausalLM",
    "DFlashQwen3XPressModel",
    "DSpineDraftModel",
    "LiLiCorrDraftModel",
    "Qwen3XPressModel",
)
_SPECULATORS = {"dflash": DFLASH, "dflash2": DFLASH2, "dspine": "DSpineDraftModel"}


def architecture_of(raw: object, origin: str) -> str:
    """Raises unless vLLM would serve it as method "dflash"."""
    identity = Identity.read(raw, origin)
    has_section = "dflash_config" in identity.other_keys
    names = identity.architectures
    if kind := identity.speculators_model_type:
        names = [_SPECULATORS.get(kind, kind)]
    elif not names and has_section:
        names = [DFLASH]
    for name in names:
        if name == DFLASH2 and identity.other_keys.get("no_rope_layers"):
            return "DFlash2RicursiveDraftModel"
        if name in (DFLASH, DFLASH2, *BUILTIN_ALIASES, *RELATIVES):
            return name
        if has_section and f"DFlash{name}" in RELATIVES:  # vLLM adds the prefix.
            return f"DFlash{name}"
    raise other_method(names[0] if names else "no architecture", origin)


def other_method(name: str, origin: str) -> OtherMethod:
    fix = "Give a DFlash draft."
    if "dspark" in name.lower():
        fix = 'Give a DFlash draft, or serve this one with "method": "dspark".'
    elif "DFlash" in name and name not in (*BUILTIN_ALIASES, *RELATIVES):
        fix = f"If it has the authors' layers and tensor names, set architectures to {DFLASH}."
    return OtherMethod(f"{origin} describes {name}, not {DFLASH} or {DFLASH2}. {fix}")
