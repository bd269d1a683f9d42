"""The draft lengths at which a GPU's graphs are captured. Each counts a request's nodes."""

from bisect import bisect_left

from vllm.config import VllmConfig

from dflash_plugin.options.schema import MAX_NODES, Options

MOST_ROWS = 1024  # A GPU is bound by compute well before this, so further nodes gain little.
MOST_REQUESTS = 512  # vLLM's graphs for plain decoding end here.
_DRAFT_LENS = tuple((1 << power) - 1 for power in range(MAX_NODES.bit_length() + 1))


def draft_lens_of(options: Options, nodes: int) -> tuple[int, ...]:
    if not options.cuts_proposals:
        return (nodes,)
    return (*(draft_len for draft_len in _DRAFT_LENS if draft_len < nodes), nodes)


def max_num_reqs_for(draft_len: int) -> int:
    """The most requests to which `auto` gives this draft length."""
    return MOST_ROWS // (draft_len + 1)


def count_padding(config: VllmConfig, num_reqs: int) -> int:
    """The requests that fill up the graph for `num_reqs`."""
    compilation = config.compilation_config
    if not compilation.cudagraph_mode.has_full_cudagraphs():
        return 0
    sizes = compilation.decode_cudagraph_capture_request_sizes or []
    index = bisect_left(sizes, num_reqs)
    return sizes[index] - num_reqs if index < len(sizes) else 0
