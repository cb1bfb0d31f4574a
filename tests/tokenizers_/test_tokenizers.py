"""Tokenizers, and where their text can be cut."""

import json
import shutil
from array import array
from types import SimpleNamespace

import pytest

from milepost_tokenizers import counters, hf
from milepost_tokenizers.engine import EngineTokenizer
from milepost_tokenizers.layout import SAMPLE, Layout
from milepost_tokenizers.template import Build
from milepost_tokenizers.vocabulary import Vocabulary
from rig.make_models import write_hf_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_hf_tokenizer(tmp_path_factory.mktemp("hf"))


@pytest.fixture(scope="module")
def model(folder):
    return hf.load(str(folder), None, Build())


@pytest.fixture
async def vocabulary(model):
    tokenizer, template = model
    return await Vocabulary.discover(tokenizer, template.source)


def test_only_control_tokens_are_places_to_cut(vocabulary):
    assert vocabulary.specials == {"<|im_start|>": 1, "<|im_end|>": 2}  # and not <tool_call>


async def test_a_tokenizer_that_starts_every_text_with_a_space_is_not_cut_between_words():
    class Spacing:
        async def encode(self, texts, parse_special=True):
            return [await self.encode_prompt(text) for text in texts]

        async def encode_prompt(self, text):
            return array("I", map(ord, " " + text))

    assert not (await Vocabulary.discover(Spacing(), "")).has_seams


def test_a_template_s_layout_is_learned_from_one_sample(model, vocabulary):
    layout = Layout.learn(model[1].render(SAMPLE), vocabulary)
    assert layout == Layout(("<|im_start|>",), "<|im_start|>user", "<|im_start|>assistant", "<|im_start|>assistant\n")
    assert Layout.learn("a template that drops the messages", vocabulary) == Layout()


async def test_a_tokenizer_folder_may_have_a_template_file_and_require_bos(folder, tmp_path):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    config = {"add_bos_token": True, "bos_token": {"content": "<|im_start|>"}, "chat_template": "old"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}new")
    tokenizer, template = hf.load(str(tmp_path / "tokenizer.json"), None, Build())
    assert template.render(SAMPLE) == "<|im_start|>new"
    assert (await Vocabulary.discover(tokenizer, "")).prefix.tolist() == [1]


@pytest.mark.parametrize(("batched", "calls"), [(True, 1), (False, 3)])
async def test_the_engine_is_asked_for_several_texts_at_once(batched, calls):
    contents = []

    async def post(_, body):
        contents.append(content := json.loads(body)["content"])
        items = content if isinstance(content, list) else [content]
        return {"tokens": [token for item in items for token in (item.encode() if isinstance(item, str) else [item])]}

    tokenizer = EngineTokenizer(SimpleNamespace(post=post))
    tokenizer.batched = batched
    results = await tokenizer.encode(["ab", "", "c"])
    assert ([ids.tolist() for ids in results], len(contents)) == ([[97, 98], [], [99]], calls)


def test_a_rank_file_that_would_make_tiktoken_panic_is_refused(tmp_path):
    (tmp_path / "ranks").write_text("YQ== 0\n")
    with pytest.raises(ValueError, match="every byte"):
        counters.load_tiktoken(str(tmp_path / "ranks"))
