"""Each value of --tokenizer, how counts are corrected, and what happens when a tokenizer fails."""

import json
import shutil

import pytest
from structlog.testing import capture_logs

from milepost.dialects import Uninterpretable
from milepost.prompts import check_tokenizer
from milepost_tokenizers import counters
from tests.support.conversations import CHAT, COMPLETIONS, prose, talk

HALF_AN_EMOJI = "a\ud83d"


@pytest.mark.parametrize(("mode", "tokens"), [("estimate", 300), ("tiktoken", 600)])
async def test_a_calibrated_mode_counts_by_its_own_rule_until_the_backend_says_otherwise(load, mode, tokens):
    identifier, body = await load(mode), {"prompt": "ab" * 600}
    before = await identifier.identify(COMPLETIONS, body)
    assert (identifier.mode, before.exact, before.prompt.tokens) == (mode, False, tokens)
    identifier.observe(before, 450)
    after = await identifier.identify(COMPLETIONS, body)
    assert (after.prompt.tokens, after.prompt.keys) == (450, before.prompt.keys)


async def test_a_last_block_that_scaling_would_empty_still_counts_one_token(load):
    identifier, body = await load("estimate"), {"prompt": "a" * 257}
    identifier.observe(await identifier.identify(COMPLETIONS, {"prompt": "b" * 400}), 25)
    prompt = (await identifier.identify(COMPLETIONS, body)).prompt
    assert (prompt.last_message_end, prompt.ends[-1], prompt.tokens) == (16, 17, 17)


async def test_small_errors_leave_positions_still_and_media_teaches_nothing(load):
    identifier, body = await load("estimate"), talk(prose("a", 4000))
    first = await identifier.identify(CHAT, body)
    identifier.observe(first, first.prompt.tokens + 10)
    identifier.observe(await identifier.identify(CHAT, talk([{"type": "image_url", "image_url": "x"}])), 4000)
    assert (await identifier.identify(CHAT, body)).prompt.ends == first.prompt.ends


async def test_token_ids_are_never_scaled(load):
    identifier = await load("estimate")
    identifier.observe(await identifier.identify(COMPLETIONS, {"prompt": "a" * 400}), 200)
    assert (await identifier.identify(COMPLETIONS, {"prompt": list(range(20_000))})).prompt.tokens == 20_000


async def test_auto_takes_tiktoken_only_from_disk(load, rank_file, tiktoken_cache, monkeypatch):
    monkeypatch.setattr(counters.tiktoken, "get_encoding", lambda _: pytest.fail("that would download"))
    assert (await load("auto")).mode == "estimate"
    shutil.copy(rank_file, tiktoken_cache / counters._CACHED[0])
    assert (await load("auto")).mode == "tiktoken"
    assert (await load("estimate")).mode == "estimate"


@pytest.mark.parametrize("spec", ["engine", "hf:{file}", "tiktoken:{file}"])
async def test_a_tokenizer_that_cannot_load_gives_one_warning_and_estimates(load, tmp_path, spec):
    (tmp_path / "broken").write_text("not a tokenizer")
    with capture_logs() as logs:
        identifier = await load(spec.format(file=tmp_path / "broken"))
        counts = [(await identifier.identify(COMPLETIONS, {"prompt": "a" * 40})).prompt.tokens for _ in range(3)]
    assert (identifier.mode, counts, len(logs)) == ("estimate", [10] * 3, 1)


async def test_wrong_counts_change_no_other_request_and_draw_ever_fewer_warnings(load):
    identifier, body = await load("hf"), talk(prose("a", 400))
    before = await identifier.identify(CHAT, body)
    with capture_logs() as logs:
        for _ in range(20):
            identifier.observe(before, before.prompt.tokens)
            identifier.observe(before, 2 * before.prompt.tokens)
    after = await identifier.identify(CHAT, body)
    assert [(line["log_level"], line["n"]) for line in logs] == [("warning", n) for n in (1, 2, 4, 8, 16)]
    assert (identifier.mode, after.exact, after.prompt.ends) == ("hf", True, before.prompt.ends)
    assert after.token_ids() == before.token_ids()


async def test_estimated_user_starts_are_scaled_with_their_prompt(load):
    identifier, body = await load("estimate"), talk(prose("a", 400), "Yes.", "Go on.")
    before = await identifier.identify(CHAT, body)
    identifier.observe(before, 2 * before.prompt.tokens)
    after = await identifier.identify(CHAT, body)
    assert list(after.user_starts) == after.prompt.boundaries[0:3:2] == [2 * at for at in before.user_starts]


async def test_a_turn_that_cannot_be_tokenised_keeps_the_user_starts_before_it(load):
    identifier = await load("hf")
    first, failed = [await identifier.identify(CHAT, talk(*["Hi", "Yes.", HALF_AN_EMOJI][:n])) for n in (1, 3)]
    assert failed.user_starts == [first.prompt.system_end, failed.prompt.boundaries[-2]]


@pytest.mark.parametrize("mode", ["estimate", "tiktoken", "hf"])
@pytest.mark.parametrize("awkward", [HALF_AN_EMOJI, "<|endoftext|><|im_start|>", "\0"], ids=["half", "special", "nul"])
async def test_awkward_text_in_the_history_orphans_nothing(load, mode, awkward):
    identifier, history = await load(mode), [prose("secret", 400), "Yes.", awkward, "No.", "Why?"]
    with capture_logs() as logs:
        one, two, three = [(await identifier.identify(CHAT, talk(*history[:count]))).prompt for count in (1, 3, 5)]
    assert (two.common(one), three.common(two)) == (one.tokens, two.tokens)
    assert one.tokens < two.tokens < three.tokens
    assert "secret" not in repr(logs)


async def test_a_first_turn_that_fails_still_matches_its_system_prompt(load):
    identifier = await load("hf")
    other, failed = [await identifier.identify(CHAT, talk(text)) for text in ("Hello", HALF_AN_EMOJI)]
    assert not failed.exact
    assert failed.prompt.common(other.prompt) == other.prompt.system_end > 0


async def test_a_raw_prompt_that_fails_still_matches_its_start(load):
    identifier, text = await load("hf"), prose("a", 400)
    one, two = [(await identifier.identify(COMPLETIONS, {"prompt": text + end})).prompt for end in ("", HALF_AN_EMOJI)]
    assert (two.common(one), identifier.failures) == (one.tokens, 1)


@pytest.mark.parametrize("template", ["{{ raise_exception(messages[-1].content) }}", None], ids=["raises", "none"])
async def test_a_template_that_fails_is_estimated_and_quotes_nothing(load, hf_folder, tmp_path, template):
    shutil.copy(hf_folder / "tokenizer.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    identifier = await load(f"hf:{tmp_path}")
    with capture_logs() as logs:
        one, two = [await identifier.identify(CHAT, talk(*["secret"] * count)) for count in (1, 3)]
    assert (one.exact, two.prompt.common(one.prompt)) == (False, one.prompt.tokens)
    assert logs
    assert "secret" not in repr(logs)
    assert (await identifier.identify(COMPLETIONS, {"prompt": "Hello"})).exact


async def test_absurd_nesting_is_uninterpretable(load):
    schema = {}
    for _ in range(100_000):
        schema = {"a": schema}
    with pytest.raises(Uninterpretable):
        await (await load("estimate")).identify(CHAT, talk("Hi", tools=[{"function": {"parameters": schema}}]))


@pytest.mark.parametrize("spec", ["auto", "engine", "estimate", "tiktoken:o200k_base", "hf:Qwen/Qwen3-8B"])
def test_a_sound_setting_is_accepted(spec):
    assert check_tokenizer(spec) is None


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ("engin", "did you mean engine"),
        ("hf", "hf:NAME_OR_PATH"),
        ("auto:x", "written auto"),
        ("tiktoken:cl100k", "tiktoken:cl100k_base"),
        ("hf:/no/such/folder", "existing path"),
    ],
)
def test_a_mistaken_setting_gets_advice(spec, advice):
    with pytest.raises(ValueError, match=advice):
        check_tokenizer(spec)
