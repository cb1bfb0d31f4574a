import asyncio
import gzip
import json
from xml.etree import ElementTree

import pytest

from milepost.cli import main
from milepost.sim.clock import Processor, in_virtual_time, now
from milepost.sim.engines import SlotEngine
from milepost.sim.trace import half, read_trace
from rig.engines import LlamaEngine, SlotCache
from rig.simulated import conversation, rigged

MOONCAKE = [
    {"timestamp": 0, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]},
    {"timestamp": 3000, "input_length": 600, "output_length": 5, "hash_ids": [0, 3]},
    {"timestamp": 6000, "input_length": 2000, "output_length": 5, "hash_ids": [0, 1, 4, 5]},
]


def recording(turns=8):
    """20,480 tokens at first, and 1,024 more on each turn. Every recording has the same ids."""
    blocks = [320 + 16 * turn for turn in range(turns)]
    requests = [
        {"t": 30.0 * n, "in": 64 * b + 9, "out": 100, "hash_ids": [*range(1, b + 1)]} for n, b in enumerate(blocks)
    ]
    return {"block_size": 64, "tool_tokens": 1000, "system_tokens": 1048, "requests": requests}


def trace(tmp_path, lines):
    (path := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    return path


def simulate(capsys, *arguments):
    assert main(["simulate", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: gzip.compress(text.encode()),
        lambda text: ("\ufeff" + text.replace("\n", "\r\n\r\n") + "\r\n").encode(),
        lambda text: text.encode("utf-16"),
        lambda text: ("\ufeff" + text.replace("\n", "\r")).encode("utf-16-be"),
        lambda text: text.replace("2000,", "2000.0,").replace("6000,", '"6000",').encode(),
    ],
    ids=["gzip", "BOM, CRLF and blank lines", "UTF-16", "big-endian UTF-16 and CR", "numbers from a spreadsheet"],
)
def test_a_trace_is_read_as_people_save_it(tmp_path, saved):
    path = trace(tmp_path, MOONCAKE)
    path.write_bytes(saved(path.read_text()))
    first, _, third = read_trace([path])
    assert (third.at, third.prompt.common(first.prompt)) == (6, 1024)
    assert third.message_hashes[0] == first.message_hashes[-1]


@pytest.mark.parametrize(
    "line", ["{", "[1]", '{"timestamp": 1}', json.dumps(MOONCAKE[0] | {"hash_ids": [0]}), '{"milepost": 2}']
)
def test_a_bad_line_of_a_trace_is_reported_with_its_number(tmp_path, capsys, line):
    (path := tmp_path / "trace.jsonl").write_text(f"{json.dumps(MOONCAKE[0])}\n\n{line}\n")
    assert main(["simulate", str(path)]) == 2
    assert capsys.readouterr().err.startswith(f"milepost: {path}, line 3: ")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{\n  "requests": []\n}', "`serve --record`, Mooncake or kv-cache-tester"),
        (b'{"prompt": "Hello"}', "`serve --record`, Mooncake or kv-cache-tester"),
        ('{"model": "caf\xe9"}'.encode("latin-1"), "can't decode byte 0xe9"),
        (gzip.compress(b"{}")[:-4], "Compressed file ended"),
    ],
    ids=["indented JSON", "other fields", "Latin-1", "half a gzip"],
)
def test_a_file_that_is_no_trace_is_refused_with_the_cause(tmp_path, capsys, content, cause):
    (path := tmp_path / "trace.jsonl").write_bytes(content)
    assert main(["simulate", str(path)]) == 2
    assert cause in capsys.readouterr().err


def test_recordings_with_global_ids_share_their_blocks_across_files(tmp_path):
    path = trace(tmp_path, [recording(1) | {"hash_id_scope": "global"}])
    first, second = read_trace([path, path])
    assert second.prompt.common(first.prompt) == first.prompt.tokens


def test_simulate_s_table_shows_whole_names_and_figures_in_80_columns(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert main(["simulate", str(trace(tmp_path, [recording()] * 6)), "--prefill", "10"]) == 0
    shown = capsys.readouterr().out
    assert {"round-robin", "Milepost", "hints", "store,", "Backends"} <= set(shown.split())
    assert "…" not in shown
    assert max(map(len, shown.splitlines())) <= 80


def test_a_terminal_is_shown_progress_in_requests(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    assert main(["simulate", str(trace(tmp_path, MOONCAKE)), "--routers", "sticky,hints", "--json"]) == 0
    shown = capsys.readouterr()
    assert "6/6" in shown.err
    assert json.loads(shown.out)["requests"] == 3


def test_an_overloaded_engine_does_work_in_proportion_to_its_queue(tmp_path, capsys, monkeypatch):
    def lookups(n_requests):
        seen = []
        monkeypatch.setattr(SlotEngine, "peek", lambda _engine, prompt: seen.append(prompt) or 0)
        simulate(capsys, trace(tmp_path, MOONCAKE[:1] * n_requests), "--backends", 1, "--routers", "round-robin")
        return len(seen)

    assert 0 < lookups(400) < 3 * lookups(200)  # a quadratic queue would take four times as many


def test_recordings_share_nothing_and_a_sub_agent_runs_beside_its_parent(tmp_path):
    nested = recording(2)
    nested["requests"].insert(1, {"t": 10.0, "type": "subagent", "requests": [{"t": 2.0, "in": 64, "hash_ids": [900]}]})
    first, child, second, other = requests = read_trace([trace(tmp_path, [nested, recording(1)])])
    assert (child.at, child.after, second.after) == (12, first, first)
    assert (second.prompt.common(first.prompt), other.prompt.common(first.prompt)) == (20_480, 0)
    assert half(requests, "second") == [other]


def test_the_ceiling_and_the_time_to_first_token_are_what_the_trace_works_out_to(tmp_path, capsys):
    report = simulate(capsys, trace(tmp_path, MOONCAKE), "--engine", "paged", "--backends", 1, "--prefill", 1000)
    assert report["ceiling"] == pytest.approx((512 + 1024) / 3700)
    assert {row["beyond_ceiling"] for row in report["results"]} == {0}
    assert report["results"][-1]["mean_first_token"] == pytest.approx((1.1 + 0.088 + 0.976) / 3)


def test_under_pressure_the_store_prefills_least_unless_its_budget_or_disk_is_too_small(tmp_path, capsys):
    flags = (trace(tmp_path, [recording()] * 6), "--backends", 2, "--slots", 1, "--cache-ram", 0, "--spread", 20)
    report = simulate(capsys, *flags, "--prompt-cache-budget", "1MB,50GB", "--plot", tmp_path / "plot.svg")
    *others, ample = report["results"]
    assert ample["beyond_ceiling"] * 5 < min(row["beyond_ceiling"] for row in others)
    assert ample["written"] > 0 == others[-1]["written"]
    assert "2: round-robin" in [text.text for text in ElementTree.parse(tmp_path / "plot.svg").iter()]

    (slow,) = simulate(capsys, *flags, "--routers", "store", "--disk", "10MB")["results"]
    assert slow["written"] * 5 < ample["written"]


async def test_a_recorded_trace_replays_to_what_the_engine_prefilled(tmp_path, capsys, log):
    chats = [conversation(1000, [600] * 4, seed) for seed in range(3)]
    async with rigged(engine := LlamaEngine(SlotCache(2, hybrid=True)), steer="off", record=tmp_path / "t") as rig:
        for messages in [
            chats[number][turn] for number, turn in ((0, 0), (0, 1), (1, 0), (0, 2), (2, 0), (1, 1), (1, 2))
        ]:
            await rig.chat(messages)
    flags = ("--backends", 1, "--routers", "off", "--cache-ram", 0, "--in-flight", 1)
    report = await asyncio.to_thread(simulate, capsys, tmp_path / "t", *flags)
    assert report["results"][0]["read"] == pytest.approx(engine.tokens_read, rel=0.01)


def test_a_simulated_save_stalls_decoding():
    async def decode_beside_a_save():
        processor = Processor()
        decoding = asyncio.create_task(processor.share(10))
        await asyncio.sleep(4)
        await processor.occupy(3)
        await decoding
        return now()

    assert in_virtual_time(decode_beside_a_save()) == pytest.approx(13)
