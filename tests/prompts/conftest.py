import json
import re
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor

import pytest

from milepost.prompts import Identifier
from rig.make_models import write_hf_tokenizer
from rig.tools import chat_template
from tests.support.conversations import REASONING_TEMPLATE

TEMPLATE = "{{ reasoning_effort }}" + REASONING_TEMPLATE


@pytest.fixture(autouse=True)
def tiktoken_cache(tmp_path, monkeypatch):
    """Empty, whatever the machine has downloaded."""
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))
    return tmp_path


@pytest.fixture(scope="session")
def hf_folder(tmp_path_factory):
    folder = write_hf_tokenizer(tmp_path_factory.mktemp("hf"))
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"chat_template": TEMPLATE}))
    return folder


@pytest.fixture
def with_template(hf_folder, tmp_path):
    """Gives the --tokenizer for one of llama.cpp's templates. Its markers are plain text, unless made `special`."""

    def spec(name, special):
        source, folder = chat_template(name).read_text(), tmp_path / name
        tokenizer = json.loads((hf_folder / "tokenizer.json").read_text())
        known = tokenizer["model"]["vocab"]
        markers = sorted(set(re.findall(r"<\|\w+\|?>|<\w+\|>", source)) - set(known)) if special else []
        tokenizer["added_tokens"] += [
            {**tokenizer["added_tokens"][0], "id": len(known) + index, "content": marker}
            for index, marker in enumerate(markers)
        ]
        folder.mkdir(exist_ok=True)
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
        return f"hf:{folder}"

    return spec


@pytest.fixture
def rank_file(tmp_path):
    """Single bytes, and one merge."""
    tokens = [*(bytes([byte]) for byte in range(256)), b"ab"]
    path = tmp_path / "ranks.tiktoken"
    path.write_bytes(b"".join(b"%s %d\n" % (b64encode(token), rank) for rank, token in enumerate(tokens)))
    return path


@pytest.fixture
def load(request):
    """`await load("hf")` gives a loaded identifier. "hf" and "tiktoken" stand for the files above."""
    with ThreadPoolExecutor(2) as executor:

        async def loaded(spec, engine=None, model="tiny"):
            if file := {"hf": "hf_folder", "tiktoken": "rank_file"}.get(spec):
                spec = f"{spec}:{request.getfixturevalue(file)}"
            identifier = Identifier(spec, model, engine, executor)
            await identifier.load()
            return identifier

        yield loaded
