"""A reasoning parser whose markers are letters, which the tiny targets write by themselves."""

from vllm.parser.engine.parser_engine import ReasoningEnd
from vllm.reasoning import ReasoningParserManager
from vllm.reasoning.basic_parsers import BaseThinkingReasoningParser

OPENING, CLOSING = "a", "b"


@ReasoningParserManager.register_module("letters")
class Letters(BaseThinkingReasoningParser):
    start_token = OPENING
    end_token = CLOSING


class LettersOrCall(Letters):
    """Reasoning also ends at "c" or "d", which are content, as the start of a tool call is."""

    @property
    def implicit_reasoning_end_token_ids(self):
        return frozenset(self.vocab[letter] for letter in "cd")

    def find_reasoning_end(self, token_ids):
        for offset, token in enumerate(token_ids):
            if token == self.end_token_id or token in self.implicit_reasoning_end_token_ids:
                return ReasoningEnd(offset, implicit=token != self.end_token_id)
        return ReasoningEnd(len(token_ids), implicit=False)
