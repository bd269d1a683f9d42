"""What start-up does with the findings of a pair check."""

from vllm.config import SpeculativeConfig

from dflash_plugin.checkpoint.errors import DraftError
from dflash_plugin.checkpoint.finding import Finding
from dflash_plugin.engine.log import logger


def raise_or_warn(spec: SpeculativeConfig, findings: list[Finding]) -> None:
    if errors := [finding for finding in findings if finding.level == "error"]:
        faults = " ".join([*(e.message for e in errors), *dict.fromkeys(e.fix for e in errors)])
        raise DraftError(f"{spec.model} does not fit {spec.target_model_config.model}. {faults}")
    for finding in findings:
        logger.warning("dflash-plugin: %s", finding)
