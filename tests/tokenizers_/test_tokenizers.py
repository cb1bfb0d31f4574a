"""Tokenizers, and where their text can be cut."""

import json
import random
import shutil
from array import array

import pytest

from milepost_tokenizers import counters, hf
from milepost_tokenizers.engine import EngineTokenizer
from milepost_tokenizers.layout import SAMPLE, Layout
from milepost_tokenizers.steps import finish
from milepost_tokenizers.tokenizer import inline
from milepost_tokenizers.vocabulary import Vocabulary
from rig.make_models import write_hf_tokenizer

WORDS = ["the", "it's", "x", "12", "é", "雨", "\n", "\n\n", " ", "  ", ".", "<|", "<|im_start|>", "<|im_end|>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_hf_tokenizer(tmp_path_factory.mktemp("hf"))


@pytest.fixture(scope="module")
def model(folder):
    return hf.load(str(folder), inline)


@pytest.fixture
async def vocabulary(model):
    tokenizer, template = model
    return await Vocabulary.discover(tokenizer, template.source)


def test_only_control_tokens_are_places_to_cut(vocabulary):
    assert vocabulary.specials == {"<|im_start|>": 1, "<|im_end|>": 2}  # and not <tool_call>


@pytest.mark.parametrize("words", [WORDS, WORDS[:-2]], ids=["many pieces", "one long piece"])
async def test_text_tokenised_in_parts_gives_the_tokens_of_the_whole(model, vocabulary, words):
    rng, (tokenizer, _) = random.Random(1), model
    text = "".join(word + rng.choice(["", " "]) for word in rng.choices(words, k=30_000))
    pieces = vocabulary.split(text)
    segments = [segment for piece in pieces for segment in vocabulary.segments(piece)]
    whole = await tokenizer.encode_prompt(text)
    assert len(segments) > 10
    assert [token for ids in await tokenizer.encode(segments) for token in ids] == whole.tolist()
    assert finish(vocabulary.split_ids(whole)) == await tokenizer.encode(pieces)


def test_ids_are_not_cut_where_two_of_them_spell_a_special_token_between_them(vocabulary):
    ids = array("I", [256, 0, 1, 5])
    assert finish(vocabulary.split_ids(ids)) == [ids[:2], ids[2:]]


async def test_a_tokenizer_that_starts_every_text_with_a_space_is_not_cut_between_words():
    class Spacing:
        async def encode(self, texts, parse_special=True):
            return [await self.encode_prompt(text) for text in texts]

        async def encode_prompt(self, text):
            return array("I", map(ord, " " + text))

    assert len((await Vocabulary.discover(Spacing(), "")).segments("some words " * 2000)) == 1


def test_a_layout_is_learned_from_one_sample(model, vocabulary):
    layout = Layout.learn(model[1].render(SAMPLE), vocabulary)
    assert layout == Layout(("<|im_start|>",), "<|im_start|>user", "<|im_start|>assistant", "<|im_start|>assistant\n")
    assert Layout.learn("a template that drops the messages", vocabulary) == Layout()


async def test_a_folder_may_have_a_template_file_and_ask_for_bos(folder, tmp_path):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    config = {"add_bos_token": True, "bos_token": {"content": "<|im_start|>"}, "chat_template": "old"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ bos_token }}new")
    tokenizer, template = hf.load(str(tmp_path / "tokenizer.json"), inline)
    assert template.render(SAMPLE) == "<|im_start|>new"
    assert (await Vocabulary.discover(tokenizer, "")).prefix.tolist() == [1]


@pytest.mark.parametrize(("batched", "calls"), [(True, 1), (False, 3)])
async def test_the_engine_is_asked_for_several_texts_at_once(batched, calls):
    asked = []

    async def post(_, body):
        asked.append(content := json.loads(body)["content"])
        items = content if isinstance(content, list) else [content]
        return {"tokens": [token for item in items for token in (item.encode() if isinstance(item, str) else [item])]}

    results = await EngineTokenizer(post, batched).encode(["ab", "", "c"])
    assert ([ids.tolist() for ids in results], len(asked)) == ([[97, 98], [], [99]], calls)


def test_a_rank_file_that_would_make_tiktoken_panic_is_refused(tmp_path):
    (tmp_path / "ranks").write_text("YQ== 0\n")
    with pytest.raises(ValueError, match="every byte"):
        counters.load_tiktoken(str(tmp_path / "ranks"))
