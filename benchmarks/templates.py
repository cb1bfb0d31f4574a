"""Run a tool loop on real chat templates, with a side request between its steps; report what each step read again.

    python -m benchmarks.templates [--steps 7] [--template NAME]... [--dialect chat|messages|responses]...

The engine has one slot, no prompt cache and a model that cannot rewind, so each side request destroys the loop's
state, and only Milepost's store can bring it back. A step's `excess` is what the engine's own counter says it read,
less the tokens by which the prompt grew. It may be 516, since the engine takes a checkpoint that far before the end.

`direct` is the same figure for the loop sent straight to the engine with no side requests. Above 516, it shows that
the template rewrites earlier turns, which no store can mend.
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.report import Row, print_json, print_table, span
from rig.one_server import ROUTES
from rig.tool_loops import measure

TEMPLATES = (
    "google-gemma-4-31B-it",
    "openai-gpt-oss-120b",
    "Qwen3.5-4B",
    "Qwen3-Coder",
    "Qwen-Qwen3-0.6B",
    "GLM-4.7-Flash",
    "deepseek-ai-DeepSeek-V4",
    "Kimi-K2-Thinking",
    "MiniMax-M2",
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "meta-llama-Llama-3.3-70B-Instruct",
    "mistralai-Ministral-3-14B-Reasoning-2512",
    "ibm-granite-granite-4.1",
    "LFM2.5-8B-A1B",
    "ByteDance-Seed-OSS",
)


async def run(templates: Sequence[str], dialects: Sequence[str], steps: int) -> list[Row]:
    """Print and return a row for each template and dialect."""
    rows = []
    for template in templates:
        with tempfile.TemporaryDirectory() as folder:
            for row in await measure(template, dialects, steps, Path(folder)):
                print_json(row)
                rows.append(row)
    return rows


def summary(rows: Sequence[Row]) -> Row:
    """Give the range of the excess over the loops that met the limit, and name the others."""
    passed = [row for row in rows if row["verdict"] == "ok"]
    others = [f"{row['template']} in {row['dialect']} ({row['verdict']})" for row in rows if row["verdict"] != "ok"]
    ranges = {key: span(passed, key, ",") if passed else "none" for key in ("excess", "direct")}
    return {"loops": len(rows), "others": ", ".join(others) or "none", **ranges}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--template", action="append", help="a file name in llama.cpp's templates, without .jinja")
    parser.add_argument("--dialect", action="append", choices=list(ROUTES))
    options = parser.parse_args()
    dialects = options.dialect or list(ROUTES)
    rows = asyncio.run(run(options.template or TEMPLATES, dialects, options.steps))
    columns = {"Loops": "{loops}", "Excess": "{excess}", "Direct": "{direct}", "Over the limit": "{others}"}
    print_table([summary(rows)], columns)


if __name__ == "__main__":
    main()
