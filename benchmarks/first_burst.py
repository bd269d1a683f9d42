"""A server's first burst of 32 requests, after single ones: `python -m benchmarks.first_burst`.

`bench` warms each load up first, so it cannot show what meeting a new one costs.
"""

from pathlib import Path

from dflash_plugin.cli.load import System, measure, warm_up
from dflash_plugin.cli.prompts import DEFAULT_PROMPTS, SkippedRecords, read_sets, stream_records
from dflash_plugin.cli.replay import BenchLoad
from dflash_plugin.cli.server import Server
from harness.pairs import BUNDLED, SMOL

FLAGS = ["--no-enable-prefix-caching", "--kv-cache-memory-bytes", str(1 << 30)]


def main() -> None:
    sets = read_sets([Path(__file__).with_name("prompts")], None)
    config = {"method": "dflash", "model": str(BUNDLED), "num_speculative_tokens": 7}
    with Server(SMOL, None, FLAGS) as plain, Server(SMOL, config, FLAGS) as plugin:
        systems = [System("plain", plain), System("plugin", plugin)]
        for system in systems:
            warm_up(system, list(stream_records(DEFAULT_PROMPTS))[:6], BenchLoad())
        theirs, ours = measure(systems, sets, BenchLoad(concurrency=32), SkippedRecords())
    speeds = [each["tokens_per_second"] for each in (theirs, ours)]
    print(
        f"Plain {speeds[0]:.0f} tokens/s, plugin {speeds[1]:.0f}: {speeds[1] / speeds[0]:.2f}x, "
        f"estimated at {ours['estimated_speed_up'] or 0:.2f}x"
    )


if __name__ == "__main__":
    main()
