"""The parts of mlx-lm's launcher that need no mlx, and the mirror of its slots. `make mlx` tests the whole."""

import json
import os
import subprocess
import sys
import threading
from array import array
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import aiohttp
import pytest
from safetensors import safe_open

from milepost.core.entry import HYBRID
from milepost.core.prompt import Prompt
from milepost.core.request import RoutingRequest, Usage
from milepost.engines.launch import Additions, Command, Keying, PrivateFolder
from milepost.engines.mirrors.memory_type import MemoryTypeEstimator
from milepost.engines.mlx_lm.launch import PYTHON_PATH, MlxLmLauncher
from milepost.engines.mlx_lm.mirror import USER_LAST
from milepost.engines.mlx_lm.python_path.milepost_launcher.identity import UNKNOWN, Identifier
from milepost.engines.mlx_lm.python_path.milepost_launcher.protocol import FOLDER_VARIABLE, KEY_VARIABLE, Status
from milepost.engines.mlx_lm.python_path.milepost_launcher.routes import Routes
from milepost.engines.mlx_lm.python_path.milepost_launcher.slots import Layers, Slots
from milepost.engines.mlx_lm.python_path.sitecustomize import launchers_command
from milepost.engines.mlx_lm.slotted import SlottedMirror

# Starting


def prepared(*words, keying=Keying.CAUTIOUS, saves=True, **environ):
    launcher = MlxLmLauncher(Command(words, len(words), environ))
    launcher.prepare(Additions(1, "k", keying, PrivateFolder(), Path("/slots"), saves, False, False))
    return launcher.command


def test_the_launcher_comes_before_the_users_own_python_path_and_gets_a_folder_only_for_the_store():
    environ = prepared("mlx_lm.server", PYTHONPATH="/mine").environ
    assert environ == {"PYTHONPATH": f"{PYTHON_PATH}:/mine", KEY_VARIABLE: "k", FOLDER_VARIABLE: "/slots"}
    assert FOLDER_VARIABLE not in prepared("mlx_lm.server", saves=False).environ
    assert prepared("mlx_lm.server", keying=Keying.NONE).environ == {}


def test_a_script_whose_python_would_ignore_the_launcher_is_run_by_that_python(tmp_path):
    script = tmp_path / "mlx_lm.server"
    script.write_text("#!/pipx/bin/python -E\n")
    script.chmod(0o755)
    command = prepared("mlx_lm.server", PATH=str(tmp_path), PYTHONPATH="/mine")
    assert (command.program, command.environ["PYTHONPATH"]) == (["/pipx/bin/python", str(script)], str(PYTHON_PATH))
    assert prepared("uv", "run", "mlx_lm.server", PATH=str(tmp_path)).program == ["uv", "run", "mlx_lm.server"]


@pytest.mark.parametrize(
    ("program", "arguments", "options"),
    [
        ("/bin/mlx_lm.server", "--model m", []),
        ("/bin/mlx_lm", "server --model m", []),
        ("-u -m mlx_lm.server", "--model m", ["-u"]),
        ("-m mlx_lm", "server --model m", []),
        ("-m mlx_lm", "generate --model m", None),
        ("/bin/poetry", "run mlx_lm.server --model m", None),
        ("", "", None),
    ],
)
def test_only_the_server_is_turned_into_the_launcher(program, arguments, options):
    command = launchers_command(f"python {program} {arguments}".split(), arguments.split())
    if options is None:
        assert command is None
    else:
        assert command == [*options, str(PYTHON_PATH / "run_launcher.py"), "mlx_lm.server", "--model", "m"]


def test_a_python_without_milepost_runs_an_unknown_server_plain_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "mlx_lm").mkdir()
    (tmp_path / "mlx_lm" / "server.py").write_text("import sys\ndef main():\n    print(sys.mine, sys.argv)\n")
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.mine = 'kept'\n")
    environ = prepared("mlx_lm.server", PYTHONPATH=str(tmp_path)).environ
    python = os.path.realpath(sys.executable)  # outside the virtual environment
    done = subprocess.run(
        [python, "-B", "-m", "mlx_lm.server", "-x"], env=environ, capture_output=True, text=True, check=True
    )
    assert done.stdout == "kept ['mlx_lm.server', '-x']\n"
    assert "mlx-lm runs plain" in done.stderr


async def test_every_request_needs_the_key_and_mileposts_own_calls_need_it_in_their_body(monkeypatch):
    monkeypatch.setattr(BaseHTTPRequestHandler, "parse_request", BaseHTTPRequestHandler.parse_request)
    Routes("k", Status("process")).serve_plain("no reason")
    key = {"Authorization": "Bearer k"}
    with ThreadingHTTPServer(("127.0.0.1", 0), BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        async with aiohttp.ClientSession(f"http://127.0.0.1:{server.server_port}") as http:

            async def status(method, path, headers, **options):
                async with http.request(method, path, headers=headers, **options) as response:
                    return response.status

            assert await status("GET", "/v1/models", {}) == 401
            assert await status("GET", "/health", {"Authorization": "Bearer é"}) == 401
            assert await status("GET", "/v1/models", key) == 501  # the bare handler's own answer
            assert await status("POST", "/launcher", key, json={}) == 404
            assert await status("POST", "/slots/0?action=save", key, data="[") == 404
            assert await status("POST", "/launcher", key, json={"key": "k"}) == 200
        server.shutdown()


# Identity and slots


def test_an_identity_follows_the_files_of_model_adapter_and_draft_and_the_flags_that_change_a_state(tmp_path):
    key = [str(tmp_path / name) for name in ("model", "adapter", "draft")]
    for folder in map(Path, key):
        folder.mkdir()
        (folder / "weights.safetensors").write_text("a")

    def identity(key=key, version="1", before=None, **flags):
        return Identifier(version, {"kv_bits": None, "temp": 0} | flags, Path).identity(key, before)

    first = identity()
    (tmp_path / "model" / "README.md").write_text("notes")
    assert identity(temp=1) == first
    others = [identity(kv_bits=4), identity(new_flag=1), identity(version="2"), identity([key[0], None, key[2]])]
    for folder in map(Path, key):
        before = Identifier("1", {}, Path).versions(key)
        (folder / "weights.safetensors").write_text("longer")
        others.append(identity())
        assert identity(before=before).startswith(UNKNOWN)
    assert len({first, *others}) == 8
    assert identity([str(tmp_path / "missing")]).startswith(UNKNOWN)


def test_a_slot_stands_for_its_requests_furthest_entry_until_the_server_evicts_that():
    slots, kept = Slots(), {}

    def keep(tokens, role="assistant", identity="model"):
        kept[identity, *tokens] = Layers()
        slots.note(identity, tokens, role, kept[identity, *tokens])

    slots.begin(0, "model", [1, 2, 3, 4])
    slots.begin(1, "model", [1, 7, 8])
    keep([1], "system")
    keep([1, 2, 3], "user")
    keep([1, 2, 3, 4, 9, 9], identity="other")
    assert [slots.length(slot) for slot in range(3)] == [3, 1, 0]
    keep([1, 2, 3, 4, 5])
    keep([1, 2, 3, 4, 5, 6])  # a later request's
    chain = slots.chain(0)
    assert (chain.tokens, [state.length for state in chain.checkpoints]) == ([1, 2, 3, 4, 5], [1, 3])
    del chain, kept["model", 1, 2, 3, 4, 5]
    assert (slots.length(0), slots.chain(0)) == (0, None)


def test_the_sample_of_the_launchers_file_has_the_fields_that_it_reads():
    with safe_open(Path(__file__).parents[1] / "state" / "fixtures" / "mlx-slot-1.bin", "numpy") as file:
        header = json.loads(file.metadata()["0.milepost"])
    assert header["version"] == 1
    assert header.keys() == {"version", "identity", "model", "tokens", "n_layers", "own_layers", "checkpoints"}


# The mirror


def turn(conversation, turns=1):
    keys = b"syst" + b"".join(b"%02d%02d" % (conversation, number) for number in range(turns)) + b"head"
    ends = array("I", [*range(500, 500 * (turns + 2), 500), 500 * (turns + 1) + 5])
    prompt = Prompt(keys, ends, 500, 1000, 500 * (turns + 1))
    return RoutingRequest(prompt, steer=True, engine={USER_LAST: True})


def mirror_of(capacity):
    return SlottedMirror(MemoryTypeEstimator([HYBRID]), capacity, lambda model: None, names_slots=True)


def serve(mirror, request, now, **usage):
    (candidate,) = mirror.match(request)
    mirror.begin(now, request, candidate.hint, now)
    tokens = request.prompt.tokens
    mirror.finish(now, Usage(**{"reached": tokens, "output": 9, "counted": tokens, "finished": True} | usage), now)
    return candidate


def lengths(mirror):
    return {slot: entry.length for slot, entry in mirror.idle()}


def test_a_conversation_has_one_slot_and_is_offered_for_saving_before_it_is_evicted():
    mirror = mirror_of(4)
    serve(mirror, turn(1), 1)
    serve(mirror, turn(1, 2), 2)
    assert lengths(mirror) == {1: 1514}
    (held,) = [entry for _, entry in mirror.idle()]
    assert serve(mirror, turn(2), 3).leaving == ((1, held),)
    assert lengths(mirror) == {0: 1014}


def test_an_entry_that_a_running_request_will_evict_is_in_doubt_so_that_its_file_may_be_restored():
    mirror = mirror_of(3)
    serve(mirror, turn(1), 1)
    assert mirror.match(turn(1, 2))[0].doubt.risk == 0
    mirror.begin(2, turn(2), 1, 2)
    assert mirror.match(turn(1, 2))[0].doubt.risk > 0


def test_a_restored_file_serves_its_own_request_and_leaves_only_its_system_prompt():
    saved = mirror_of(10)
    serve(saved, turn(1), 1)
    mirror = mirror_of(10)
    mirror.load(0, saved.idle()[0][1])
    assert serve(mirror, turn(1, 2), 2).reuse == 1000
    assert mirror.match(turn(2))[0].reuse == 500


def test_the_launchers_lengths_mend_what_the_mirror_could_not_know():
    mirror = mirror_of(10)
    serve(mirror, turn(1), 1)
    serve(mirror, turn(2), 2, counted=None, output=0, first_token=0.1, slot_lengths=[0, 1300])
    assert lengths(mirror) == {1: 1300}  # the first was evicted, and the second was a stream with no usage
    serve(mirror, turn(3), 3, counted=None, finished=False, slot_lengths=[1000, 1300])  # it was left unanswered
    assert lengths(mirror) == {1: 1300}
