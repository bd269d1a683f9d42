"""The memory that `history_tokens` takes on each rank. The engine and `doctor` both ask here."""

_BYTES_PER_TOKEN = 60
_MIN_BYTES = 1 << 20  # Even a small history has an index in which keys seldom meet.


def count_history_bytes(history_tokens: int) -> int:
    """At most."""
    return _BYTES_PER_TOKEN * history_tokens + _MIN_BYTES + 1024 if history_tokens else 0


def check_history_fits(history_tokens: int, room: int) -> None:
    """`room` is in bytes."""
    if count_history_bytes(history_tokens) <= room:
        return
    # A hundredth is left over, since ranks and runs differ a little.
    most = max(room - count_history_bytes(1), 0) // _BYTES_PER_TOKEN * 99 // 100
    raise ValueError(
        f"speculator_options: history_tokens is {history_tokens}, which takes "
        f"{count_history_bytes(history_tokens) / 2**30:.2f} GiB. Only {max(room, 0) / 2**30:.2f} "
        f"GiB is left beside the weights and the KV cache. Set it to {most} or less."
    )
