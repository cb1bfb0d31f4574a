"""Text and token ids are cut into the same pieces, and cutting changes no token."""

import random
from array import array

import pytest

from milepost.prompts.pieces import ByteCache, Encoder
from milepost_tokenizers import hf
from milepost_tokenizers.steps import finish
from milepost_tokenizers.template import Build
from milepost_tokenizers.vocabulary import Vocabulary

WORDS = ["the", "it's", "x", "12", "é", "雨", "\n", "\n\n", " ", "  ", ".", "<|", "<|im_start|>", "<|im_end|>"]


@pytest.fixture
def tokenizer(hf_folder):
    return hf.load(str(hf_folder), None, Build())[0]


@pytest.fixture
async def encoder(tokenizer):
    return Encoder(tokenizer, await Vocabulary.discover(tokenizer, "<|im_start|> <|im_end|>"))


@pytest.mark.parametrize("words", [WORDS, WORDS[:-2]], ids=["many pieces", "one long piece"])
async def test_text_tokenised_in_parts_gives_the_tokens_of_the_whole(tokenizer, encoder, words):
    rng = random.Random(1)
    text = "".join(word + rng.choice(["", " "]) for word in rng.choices(words, k=30_000))
    found, whole = await encoder.pieces(text, media=False), await tokenizer.encode_prompt(text)
    assert sum(len(encoder.segments(part)) for part, _ in found) > 10
    assert [token for _, piece in found for token in piece.ids] == whole.tolist()
    assert finish(encoder.pieces_of_ids(whole)) == [piece for _, piece in found]


def test_ids_are_not_cut_where_two_of_them_spell_a_special_token_between_them(encoder):
    ids = array("I", [256, 0, 1, 5])
    assert [piece.ids for piece in finish(encoder.pieces_of_ids(ids))] == [ids[:2], ids[2:]]


def test_a_byte_cache_drops_the_least_recently_used_and_refuses_a_giant():
    cache = ByteCache(30_000, len)
    for key in "abc":
        cache.put(key, bytes(9000))
    cache.get("a")
    cache.put("d", bytes(9000))
    cache.put("giant", bytes(20_000))
    assert sorted(cache) == ["a", "c", "d"]
