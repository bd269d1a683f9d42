"""A reasoning parser whose markers are letters, which the tiny targets write by themselves."""

from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

OPENING, CLOSING = "a", "b"


@ReasoningParserManager.register_module("letters")
class Letters(BaseThinkingReasoningParser):
    start_token = OPENING
    end_token = CLOSING
