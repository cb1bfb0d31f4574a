"""What a release stored must open whole in every later one. The files in fixtures/ are never made again."""

import shutil
from itertools import pairwise
from pathlib import Path

import msgpack
import pytest
from xxhash import xxh32_digest

from milepost.config.redis_url import read_redis_url
from milepost.sim.trace import read_trace
from milepost.state import codec, wire
from milepost.state.changes import ResponseStored
from milepost.state.migration import MIGRATIONS
from milepost.state.overrides import Override
from milepost.state.overrides_file import read_overrides
from milepost.state.responses_file import read_responses
from milepost.store.catalogue import Catalogue
from milepost.store.changes import CatalogueContents
from milepost.store.upkeep.catalogue_file import CatalogueFile
from rig.engines import LlamaEngine, SlotCache
from rig.simulated import conversation, rigged
from tests.state.scenes import candidate, files, load, turn

FIXTURES = Path(__file__).with_name("fixtures")


async def fill(redis, fixture):
    stored = msgpack.unpackb((FIXTURES / fixture).read_bytes())
    await redis.call("HSET", "{old}:meta", *stored["meta"])
    await redis.call("SET", "{old}:snapshot", stored["snapshot"])
    for position, line in stored["log"]:
        await redis.call("XADD", "{old}:log", position, *line)


async def test_version_1_of_the_redis_state_opens_whole(redis, join, log):
    await fill(redis, "redis-1.msgpack")
    state = await join(redis.url, redis_prefix="old")

    assert log == []
    assert await redis.call("HGET", "{old}:meta", "version") == b"%d" % wire.VERSION
    assert sorted(position for position, _ in files(state).values()) == [512, 612, 612, 712]
    assert candidate(state, turn("p", 2, 100), "paged").reuse == 608
    assert candidate(state, turn("b", 2, 100), "slots").plan.restore.file.position == 612
    assert all(file.synced for file in state.ledger.store.catalogue.files.values())  # so none is dropped
    assert load(state) == {"slots": 0, "paged": 0}
    assert {name: noted.backend for name, noted in state.ledger.responses.items()} == {
        "resp_1": "paged",
        "resp_2": "paged",
    }
    assert turn("a", 1, 100).prompt.chain in state.ledger.sessions.pins
    assert [record.id for record in state.ledger.history.records] == ["a-1", "b-1", "p-1", "a-2"]


@pytest.mark.parametrize("version", [3, 4])
async def test_later_versions_of_the_redis_state_open_whole(redis, join, log, version):
    await fill(redis, f"redis-{version}.msgpack")
    state = await join(redis.url, redis_prefix="old")

    assert log == []
    assert candidate(state, turn("a", 3), "slots").plan.restore.file.position == 2514
    assert state.ledger.responses["resp_1"].tenant == "ann"


@pytest.mark.parametrize("version", [3, 4])
def test_later_versions_of_the_state_folder_open_whole(tmp_path, log, version):
    shutil.copy(FIXTURES / f"catalogue-{version}.msgpack", tmp_path / "catalogue.msgpack")
    found = (file := CatalogueFile(tmp_path, 8800)).open()
    file.close()
    assert max(each.reuse(turn("a", 3).prompt) for each in found.contents.files) > 2500
    assert (found.backends["slots"].resumes, log) == ("checkpoints", [])
    assert read_overrides(FIXTURES / "orders-2.json") == [Override("tenant", "slots\nann", 1.0, 1.0)]
    assert read_responses(FIXTURES / "responses-1.jsonl") == [ResponseStored("resp_1", "paged", "ann")]


def stored_fields():
    for layout in wire.SCHEMA.values():
        for field in layout.fields.values():
            name = f"{layout.stored_name}.{field.stored_name}"
            yield name if field.default is wire.REQUIRED else f"{name}={field.default!r}"


@pytest.mark.parametrize("version", [1, *range(3, wire.VERSION + 1)])
def test_every_field_of_each_version_keeps_its_default_or_is_migrated(version):
    """Defaults are not stored, so changing one would change what old values mean."""
    now = {line.partition("(")[0] for line in stored_fields()}
    joined_into = {"Ask": "Demand", "Turn": "Demand", "Offer": "Bid", "Outcome": "Report"}
    kept = 0
    for line in (FIXTURES / f"redis-{version}-fields.txt").read_text().splitlines():
        old_name, field = line.partition("=")[0].split(".")
        name, flat = old_name, {} if field == "guess" else {field: ()}
        for migrate in MIGRATIONS[version]:
            name, flat = migrate(name, flat) if name else (name, flat)
        if name in (old_name, "") and field in flat and field != "spent":
            assert line.replace(old_name, name or joined_into[old_name], 1).partition("(")[0] in now
            kept += 1
    assert kept > len(now) / 2


def test_a_field_that_the_schema_lacks_is_an_error_and_not_a_silent_loss():
    def stored(**more):
        packed = msgpack.packb({"": "Snapshot", "heard": {}, "at": 0.0, "changes": [], **more})
        return bytes([wire.VERSION]) + xxh32_digest(packed) + packed

    assert codec.decode(stored()) == wire.Snapshot({}, 0.0, ())
    with pytest.raises(codec.Corrupt):
        codec.decode(stored(unheard_of=1))


@pytest.mark.parametrize("version", [0, 2])
def test_a_version_that_no_release_wrote_counts_as_damage(version):
    sound = codec.encode(wire.Snapshot({}, 0.0, ()))
    with pytest.raises(codec.Corrupt, match="no release"):
        codec.decode(bytes([version]) + sound[1:])


def test_version_1_of_the_state_folder_opens_whole(tmp_path, log):
    shutil.copy(FIXTURES / "catalogue-1.msgpack", tmp_path / "catalogue.msgpack")
    found, catalogue = (file := CatalogueFile(tmp_path)).open(), Catalogue()
    file.close()
    catalogue.take_in(found.contents)
    asked = turn("a", 3, 100).prompt
    assert max(each.reuse(asked) for each in catalogue.matching("abc123", asked)) == 712
    assert (len(catalogue.files), found.backends["slots"].group, log) == (4, "abc123", [])
    assert read_overrides(FIXTURES / "orders-1.json")[-1] == Override("drain", "slots", 1.0, 2.0)


def test_version_1_of_the_recorded_trace_opens_whole():
    first, second = read_trace([FIXTURES / "trace-1.jsonl"])
    assert (second.after, second.prompt.common(first.prompt), second.prompt.system_end) == (
        first,
        first.prompt.tokens,
        100,
    )


@pytest.mark.parametrize(
    ("content", "kept"), [(msgpack.packb({"version": wire.VERSION + 1}), True), (b"\xc1 junk", False)]
)
def test_a_newer_catalogue_is_left_alone_and_a_damaged_one_replaced(tmp_path, log, content, kept):
    (path := tmp_path / "catalogue.msgpack").write_bytes(content)
    file = CatalogueFile(tmp_path)
    file.write(file.open() or wire.StateFolder(CatalogueContents((), (), ()), {}, {}))
    file.close()
    assert (path.read_bytes() == content, len(log)) == (kept, 1)


async def test_neither_redis_nor_the_state_folder_nor_a_trace_holds_prompt_text(redis, tmp_path):
    turns = conversation(300, [300, 300], "private")
    tools = [{"type": "function", "function": {"name": "confidential_tool"}}]
    where = {"redis": read_redis_url(redis.url), "state_dir": tmp_path / "state", "record": tmp_path / "trace"}
    async with rigged(LlamaEngine(SlotCache()), **where) as rig:
        for messages in turns:
            await rig.chat(
                messages, {"x-session-id": "confidential-id", "Authorization": "Bearer confidential"}, tools=tools
            )
    await redis.call("CONFIG", "SET", "rdbcompression", "no")
    await redis.call("SAVE")
    stored = b"".join(
        path.read_bytes()
        for path in (tmp_path / f"{redis.port}.rdb", tmp_path / "trace", *(tmp_path / "state").glob("*"))
    )
    assert b"Begun" in stored
    assert b"confidential" not in stored
    for words in (message["content"].split() for message in turns[-1]):
        assert not any(" ".join(pair).encode() in stored for pair in pairwise(words))
