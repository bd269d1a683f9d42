"""What the plugin makes of each of vLLM's own speculators. The engine and the tools ask here."""

from collections.abc import Mapping
from dataclasses import replace
from enum import Enum
from typing import Any

from dflash_plugin.options.presets import SampleMethods, fit_to_sample_methods, resolve_with_draft
from dflash_plugin.options.schema import Options
from dflash_plugin.options.support import Deployment

METHOD_NAMES = {
    "mtp": "MTP",
    "eagle": "EAGLE",
    "eagle3": "EAGLE-3",
    "dspark": "DSpark",
    "dflash": "vLLM's DFlash",
    "draft_model": "draft model",
}
DFLASH_ONLY = ("block_layout", "draft_window", "draft_head")


def usual_name(method: str) -> str:
    """vLLM also takes a family's own name for MTP, such as qwen3_5_mtp."""
    return "mtp" if method.endswith("_mtp") else method


class Offer(Enum):
    """Where a speculator lets us read more than its chain."""

    STEPS = "the logits of each step"
    BLOCK = "the logits of a whole block"
    MARKOV = "the logits of each step of a Markov head"
    LATTICE = "candidates, and a score for each neighbouring pair"
    NOTHING = "only its chain"


_OFFERS = {
    "MTPSpeculator": Offer.STEPS,
    "MultiModuleMTPSpeculator": Offer.STEPS,
    "Gemma4Speculator": Offer.STEPS,
    "EagleSpeculator": Offer.STEPS,
    "StandaloneARSpeculator": Offer.STEPS,
    "DFlashSpeculator": Offer.BLOCK,
    "DSparkSpeculator": Offer.MARKOV,
    "CohereDSparkSpeculator": Offer.MARKOV,
    "DFlash2Speculator": Offer.LATTICE,
    "DSpineSpeculator": Offer.LATTICE,
    "LiLiCorrSpeculator": Offer.LATTICE,
}


def offer_of(speculator_class: str, hides_logits: bool) -> Offer:
    """`hides_logits` is for settings under which no rank has them all, or a kernel keeps them."""
    offer = _OFFERS.get(speculator_class.rpartition(".")[2], Offer.NOTHING)
    return Offer.NOTHING if hides_logits else offer


def expected_offer(settings: Mapping[str, Any], draft_name: str) -> Offer:
    """For a tool that has not loaded vLLM's classes. `draft_name` may be an architecture's."""
    name = draft_name.lower().replace("-", "")
    if settings.get("use_local_argmax_reduction") or "xpress" in name or "inkling2" in name:
        return Offer.NOTHING
    return {"dspark": Offer.MARKOV, "dflash": Offer.BLOCK}.get(settings["method"], Offer.STEPS)


def reason_for_vllm_alone(
    settings: Mapping[str, Any], offer: Offer, deployment: Deployment
) -> str | None:
    """Why a config with this method and these keys gains nothing from `speculator_options`."""
    method, methods = settings["method"], SampleMethods.of(settings)
    given = settings["speculator_options"]
    if method in ("ngram", "ngram_gpu", "suffix"):
        return f'{method} has no draft to wrap; the plugin\'s own lookup is "method": "dflash"'
    if method not in METHOD_NAMES:
        return f"the plugin cannot wrap the method {method}"
    if not deployment.has_our_worker:
        return "worker_cls or the executor needs a worker other than the plugin's"
    if not methods.is_lossless:
        return f"rejection_sample_method is {methods.rejection}"
    if methods != SampleMethods() and given.get("shared_noise") is False:
        return "shared_noise is false, and the sample methods need vLLM's sampler"
    if methods.draft != "greedy" and offer is Offer.NOTHING:
        return "its drafts are sampled, and it shows no logits to add the target's noise to"
    return None


def resolve_wrapped(settings: Mapping[str, Any], deployment: Deployment) -> Options:
    given = settings["speculator_options"]
    if settings["method"] == "dflash":  # The checkpoint chose vLLM's model, and not the user.
        given = {key: value for key, value in given.items() if key not in DFLASH_ONLY}
    for key in DFLASH_ONLY:
        if given.get(key, default := getattr(Options(), key)) != default:
            raise ValueError(
                f"speculator_options: {key} is {given[key]!r}, but it applies only to the plugin's "
                f"own DFlash model, and this draft is vLLM's. Leave it out."
            )
    options = resolve_with_draft(given, settings["num_speculative_tokens"], deployment)
    options = fit_to_sample_methods(options, given, SampleMethods.of(settings), deployment)
    return replace(options, draft_head="full")
