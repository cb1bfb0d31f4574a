"""The benchmarks' commands, at a size that only shows that they run and count what they say."""

import json
import re
import subprocess
import sys

import pytest

from rig.accuracy import summarise
from rig.make_models import model_path
from rig.tools import ROOT, llama_server, smollm2_file


def benchmark(name, *arguments):
    """The JSON lines that it prints."""
    # Asked for here, so that a lack skips the test instead of failing the command.
    llama_server()
    smollm2_file("tokenizer.json")
    model_path("hybrid")
    command = [sys.executable, "-m", f"benchmarks.{name}", *arguments]
    done = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


@pytest.mark.real
def test_one_agent_behind_milepost_prefills_little_more_than_the_floor():
    (result,) = benchmark("fleet", "milepost --steer hints", "--agents", "1", "--turns", "4")
    assert result["errors"] == 0
    assert result["prompt"] > 2 * result["floor"]
    assert 0.98 <= result["read_over_floor"] <= 1.1


@pytest.mark.real
def test_on_one_server_a_cache_that_never_fills_prefills_the_floor_and_only_the_store_writes_files():
    sizes = "--agents 3 --turns 3 --past-turns 2 --turn-tokens 300 --system-tokens 20 --parallel 1"
    options = f"--model hybrid --seeds 1 --cache-ram 0 {sizes}".split()
    direct, unlimited, store = benchmark("one_server", "direct", "unlimited", "store", *options)
    assert direct["floor"] == unlimited["floor"] == store["floor"] > 3 * 2 * 300
    assert direct["errors"] == unlimited["errors"] == store["errors"] == 0
    assert 0.98 <= unlimited["read_over_floor"] <= 1.1
    assert direct["kept_mb"] == direct["saved_mb"] == 0
    assert store["kept_mb"] > 0
    assert store["saved_mb"] > 0


@pytest.mark.real
def test_conversations_with_tools_are_counted_exactly_by_the_engine_and_by_its_hub_tokenizer(tmp_path):
    def conversation(city):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": f'{{"city":"{city}"}}'}}
        return [
            {"role": "system", "content": "Answer briefly. " * 100},
            {"role": "user", "content": f"Will it rain in {city}?"},
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "name": "weather", "content": "dry"},
            {"role": "assistant", "content": "No."},
        ]

    tool = {"name": "weather", "description": "Today's forecast.", "parameters": {"type": "object", "properties": {}}}
    (tmp_path / "airline_tools.json").write_text(json.dumps([{"type": "function", "function": tool}]))
    (tmp_path / "gpt-4o-airline.json").write_text(json.dumps([{"traj": conversation(c)} for c in ("Oslo", "Lima")]))

    results = benchmark("tau", tmp_path, "--models", "hybrid", "--tokenizers", "engine", "hf")

    assert [(r["tokenizer"], r["requests"], r["errors"], r["exact_count"]) for r in results] == [
        ("engine", 4, 0, 1),
        ("hf", 4, 0, 1),
    ]


def test_errors_and_missing_headers_count_against_the_accuracy_figures():
    rows = [
        {"backend": "a", "prompt": 1000, "counted": 1000, "cached": 500, "predicted": 520},
        {"backend": "a", "prompt": 1000, "counted": 1010, "cached": 500, "predicted": 479},
        {"backend": "a", "prompt": 1000, "counted": None, "cached": 0, "predicted": None},
        {"error": "502"},
    ]
    assert summarise(rows, ["a", "b"]) == {
        "requests": 4,
        "errors": 1,
        "shares": [0.75, 0],
        "exact_count": 0.25,
        "median_count_error": 0.01,
        "reuse_predicted": 0.25,
        "prompt": 3000,
    }


def test_the_performance_page_marks_each_section_that_the_benchmarks_write_once():
    command = [sys.executable, "-m", "benchmarks.everything", "--list"]
    listed = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    marked = re.findall(r"<!-- (\S+) -->`python -m benchmarks", (ROOT / "docs" / "performance.md").read_text())
    assert sorted(marked) == sorted(line.split()[0] for line in listed.splitlines())
