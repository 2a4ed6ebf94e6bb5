"""Times `attntune study` on generated traces, and takes its peak memory. Needs no GPU."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "dtype": "bfloat16",
}


def requests(rows: int) -> Iterator[tuple[int, int]]:
    rng = random.Random(0)
    for _ in range(rows):
        yield 1 + int(rng.lognormvariate(8.5, 1)), 1 + int(rng.lognormvariate(5, 1))


def plain_csv(rows: int) -> Iterator[str]:
    yield "TIMESTAMP,ContextTokens,GeneratedTokens\n"
    yield from (f"2026-01-01 00:00:00.0000000,{p},{o}\n" for p, o in requests(rows))


def spreadsheet_csv(rows: int) -> Iterator[str]:
    yield "Requests\n\nPrompt tokens;Output tokens\n"
    yield from (f"{p:,};{o:,}\n".replace(",", ".") for p, o in requests(rows))


def json_lines(rows: int) -> Iterator[str]:
    """With an id for each 512 tokens of the prompt, as traces of prefix caches have."""
    for row, (prompt, output) in enumerate(requests(rows)):
        blocks = list(range(row, row + 1 + prompt // 512))
        lengths = {"input_length": prompt, "output_length": output}
        yield json.dumps({"timestamp": row, **lengths, "hash_ids": blocks}) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows

    print(f"{'trace':18}{'file (MB)':>10}{'wall (s)':>10}{'CPU (s)':>10}{'peak (MB)':>11}")
    with tempfile.TemporaryDirectory() as folder:
        config, trace = Path(folder, "config.json"), Path(folder, "trace")
        config.write_text(json.dumps(CONFIG))
        for lines in (plain_csv, spreadsheet_csv, json_lines):
            with trace.open("w") as file:
                file.writelines(lines(rows))
            arguments = ["study", "--model", config, "--trace", trace, "--for", "inference"]
            start = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "attntune", *arguments], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            wall_s, cpu_s = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
            if status:
                sys.exit(f"attntune study failed on {lines.__name__}.")
            sizes = f"{trace.stat().st_size / 1e6:10.0f}{wall_s:10.1f}{cpu_s:10.1f}"
            print(f"{lines.__name__:18}{sizes}{usage.ru_maxrss * 1024 / 1e6:11.0f}")


if __name__ == "__main__":
    main()
