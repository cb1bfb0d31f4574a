"""What the engine gets under `--repair system-prompt`, turn by turn."""

import json
import random
from itertools import count

import pytest

from milepost.dialects import ROUTED, turn_reader
from milepost.dialects.line_changes import MAX_CHANGED_LINES, edited, few_edits
from milepost.dialects.request import texts
from milepost.dialects.system_prompt import MAX_NOTES_CHARACTERS, body_for, conversation_after
from milepost.dialects.turn_reader import TurnReader
from tests.support.system_prompts import MONDAY, PATHS, RULES, TUESDAY, WEDNESDAY, fields_of

TO_TUESDAY = "  <env>\n- Today is Monday\n+ Today is Tuesday\n</system-reminder>"
TALK = ("hello", "hi", "fix it", "done", "why", "because", "thanks", "welcome", "bye")


class Repair:
    """The decisions, with every conversation remembered."""

    def __init__(self, dialect="chat"):
        self.name = dialect
        self.dialect = ROUTED[PATHS[dialect]]
        self.known = {}
        self._reader = TurnReader()
        self._names = count()

    def forward(self, fields, sender=("", "")):
        body = json.dumps(fields).encode()
        turn = self._reader.read(self.dialect, body, sender)
        if turn is None:
            return body
        conversation = conversation_after(turn, reversed(self.known.values()), str(next(self._names)))
        self.known.pop(conversation.name, None)
        self.known[conversation.name] = conversation
        return body_for(self.dialect, body, turn, conversation)

    def send(self, system, *said, sender=("", ""), **more):
        """Return the text of each message that the engine gets."""
        forwarded = json.loads(self.forward(fields_of(self.name, system, *said, **more), sender))
        return ["".join(texts(message)) for message in self.dialect.read(forwarded).messages]

    def talk(self, *systems):
        """Send one turn of `TALK` under each system prompt, and return the last."""
        return [self.send(system, *TALK[: 2 * turn + 1]) for turn, system in enumerate(systems)][-1]


@pytest.fixture(params=PATHS)
def repair(request):
    return Repair(request.param)


def as_the_model_reads_it(prompt):
    """Return the lines of the system prompt, with each note's changes made, in no order."""
    lines = prompt[0].split("\n")
    for message in prompt[1:]:
        for line in message.partition("<system-reminder>")[2].split("\n"):
            if line.startswith("- "):
                lines.remove(line[2:])
            elif line.startswith("+ "):
                lines.append(line[2:])
    return sorted(lines)


def test_a_changed_line_goes_into_the_newest_message_and_stays_there(repair):
    second = repair.talk(MONDAY, TUESDAY)
    assert second[:3] == [MONDAY, "hello", "hi"]
    assert second[3].startswith("fix it\n\n<system-reminder>\n")
    assert second[3].endswith(TO_TUESDAY)
    assert repair.send(TUESDAY, *TALK[:5]) == [*second, "done", "why"]
    assert len(repair.known) == 1


def test_an_unchanged_conversation_keeps_every_byte(repair):
    for length in (1, 3, 5):
        fields = fields_of(repair.name, MONDAY, *TALK[:length])
        assert repair.forward(fields) == json.dumps(fields).encode()


@pytest.mark.parametrize(("system", "day"), [(WEDNESDAY, "Wednesday"), (MONDAY, "Monday")], ids=["on", "back"])
def test_a_second_change_is_a_second_note(repair, system, day):
    second = repair.talk(MONDAY, TUESDAY)
    third = repair.send(system, *TALK[:5])
    assert third[:4] == second
    assert f"- Today is Tuesday\n+ Today is {day}\n" in third[5]


def test_removed_and_added_lines_are_told_with_their_places():
    changed = "Be brief.\n" + MONDAY.replace("Platform: linux\n", "") + "\nM orders.py"
    note = Repair().talk(MONDAY, changed)[-1]
    assert "  (at the start)\n+ Be brief.\n" in note
    assert "  Today is Monday\n- Platform: linux\n" in note
    assert "  Answer in English.\n+ M orders.py\n" in note


def test_a_retry_gets_the_same_prompt_or_one_note_for_its_own_system_prompt(repair):
    second = repair.talk(MONDAY, TUESDAY)
    assert repair.send(TUESDAY, *TALK[:3]) == second
    assert repair.send(WEDNESDAY, *TALK[:3])[3] == second[3].replace("Tuesday", "Wednesday")
    assert repair.send(MONDAY, *TALK[:3]) == [MONDAY, *TALK[:3]]


def test_an_edit_before_a_note_moves_it_and_the_first_branch_keeps_its_own(repair):
    first_branch = repair.talk(MONDAY, MONDAY, TUESDAY, TUESDAY)
    edit = repair.send(TUESDAY, *TALK[:4], "how")
    assert edit[:5] == [MONDAY, *TALK[:4]]
    assert edit[5].endswith(TO_TUESDAY)
    assert repair.send(TUESDAY, *TALK) == [*first_branch, "welcome", "bye"]


def test_a_note_does_not_stay_at_a_place_where_a_rewritten_history_has_something_else():
    repair = Repair()
    repair.talk(MONDAY, MONDAY, TUESDAY)
    rewritten = [*TALK[:4], {"role": "assistant", "content": "a summary"}, "ok", "go on"]
    prompt = repair.send(TUESDAY, *rewritten)
    assert prompt[5] == "a summary"
    assert prompt[7].endswith(TO_TUESDAY)


def test_a_second_conversation_with_the_same_opening_does_not_take_the_place_of_the_first():
    repair = Repair()
    repair.talk(MONDAY, MONDAY, MONDAY)
    repair.send(MONDAY, "hello", "hi", "something else")
    assert repair.send(TUESDAY, *TALK[:7])[0] == MONDAY


def test_a_side_request_on_the_same_history_neither_gets_nor_takes_its_notes():
    repair = Repair()
    second = repair.talk(MONDAY, TUESDAY)
    assert repair.send("Write a title.", *TALK[:4], "title?") == ["Write a title.", *TALK[:4], "title?"]
    assert repair.send(TUESDAY, *TALK[:5])[:4] == second


def test_a_compacted_history_goes_as_it_came_and_begins_a_conversation(repair):
    repair.talk(MONDAY, TUESDAY)
    assert repair.send(TUESDAY, "summary", "ok", "go on") == [TUESDAY, "summary", "ok", "go on"]
    assert repair.send(WEDNESDAY, "summary", "ok", "go on", "done", "why")[0] == TUESDAY


def test_a_large_change_goes_as_it_came_and_later_small_ones_are_repaired():
    rules = "\n".join(f"Rule {number} is to be kept." for number in range(200))
    more = rules + "\nAnother rule." * (MAX_CHANGED_LINES + 1)
    repair = Repair()
    assert repair.talk(rules, rules, more) == [more, *TALK[:5]]
    assert repair.send(more + "\nOne more.", *TALK[:7])[0] == more


@pytest.mark.parametrize("system", ["Translate into French.", [{"type": "text", "text": MONDAY}] * 2], ids=range(2))
def test_another_prompt_or_another_number_of_blocks_goes_as_it_came(system):
    repair = Repair("messages")
    repair.talk(MONDAY)
    fields = fields_of("messages", system, *TALK[:3])
    assert json.loads(repair.forward(fields)) == fields


def test_notes_never_take_more_than_their_share_of_the_context():
    repair = Repair()
    said = ["hello"]
    systems_sent = set()
    for turn in range(12):
        prompt = repair.send(RULES.format(f"{turn}" * 1000), *said)
        assert sum(map(len, prompt[1:])) < MAX_NOTES_CHARACTERS + 200
        systems_sent.add(prompt[0])
        said += [f"reply {turn}", "more"]
    assert len(systems_sent) == 2


CALLS = {
    "chat": (
        {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "ls", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "c", "content": "a.py"},
    ),
    "messages": (
        {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "ls", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "a.py"}]},
    ),
    "responses": (
        {"type": "function_call", "call_id": "c", "name": "ls", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": "a.py"},
    ),
}


def test_a_note_joins_a_tools_result_and_adds_no_turn_of_the_users(repair):
    repair.talk(MONDAY)
    prompt = repair.send(TUESDAY, "hello", *CALLS[repair.name])
    assert len(prompt) == 4
    assert prompt[3].startswith("a.py\n\n")
    assert prompt[3].endswith(TO_TUESDAY)


def test_a_reply_that_is_to_be_continued_carries_no_note():
    repair = Repair("messages")
    repair.talk(MONDAY, MONDAY)
    prompt = repair.send(TUESDAY, *TALK[:6])
    assert prompt[5].endswith(TO_TUESDAY)
    assert prompt[6] == "because"


def test_blocks_a_moving_cache_mark_and_the_billing_line_do_not_disturb_the_notes():
    def system(stamp, text):
        return [{"type": "text", "text": f"x-anthropic-billing-header: cch={stamp};"}, {"type": "text", "text": text}]

    repair = Repair("messages")
    marked = {"role": "user", "content": [{"type": "text", "text": "fix it", "cache_control": {"type": "ephemeral"}}]}
    first = repair.send(system(1, MONDAY), "hello")
    second = repair.send(system(2, TUESDAY), "hello", "hi", marked)
    assert second[0] == first[0]
    assert "billing" not in second[3]
    assert repair.send(system(3, TUESDAY), *TALK[:5]) == [*second, "done", "why"]


def test_a_developer_message_after_the_instructions_is_part_of_the_system_prompt():
    def fields(day, *said):
        request = fields_of("responses", "Be kind.", *said)
        request["input"].insert(0, {"role": "developer", "content": [{"type": "input_text", "text": day}]})
        return request

    repair = Repair("responses")
    repair.forward(fields(MONDAY, "hello"))
    items = json.loads(repair.forward(fields(TUESDAY, *TALK[:3])))["input"]
    assert items[0]["content"][0]["text"] == MONDAY
    assert items[3]["content"].endswith(TO_TUESDAY)


def test_a_first_input_that_is_a_string_is_recognised_and_a_stored_history_is_left_alone():
    repair = Repair("responses")
    repair.forward({"model": "mock", "instructions": MONDAY, "input": "hello"})
    assert repair.send(TUESDAY, *TALK[:3], conversation="conv_1")[0] == TUESDAY
    assert repair.send(TUESDAY, *TALK[:3])[0] == MONDAY


@pytest.mark.parametrize(
    "other",
    [{"sender": ("bob", "")}, {"sender": ("", "bob")}, {"user": "bob"}, {"model": "b"}, {"cache_salt": "b"}],
    ids=str,
)
def test_the_same_history_of_another_sender_or_model_is_another_conversation(other):
    repair = Repair()
    repair.talk(MONDAY, MONDAY)
    assert repair.send(TUESDAY, *TALK[:5], **other) == [TUESDAY, *TALK[:5]]


def test_conversations_that_open_alike_never_get_each_others_system_prompt():
    def prompt(name, hour):
        return RULES.format(f"The user is {name}.\nIt is {hour} o'clock.")

    repair = Repair()
    repair.send(prompt("Ann", 1), "hello")
    repair.send(prompt("Ann", 1), "hello", "hi", "Am I ill?")
    repair.send(prompt("Cy", 1), "hello")
    sent_for_others = [
        repair.send(prompt("Di", 2), "hello", "hey", "a", "b", "c"),  # began before the repair was on
        repair.send(prompt("Bob", 2), "hello"),
        repair.send(prompt("Bob", 3), "hello", "hi", "fix it"),
        repair.send(prompt("Bob", 4), "hello", "hi", "fix it", "done", "why"),
    ]
    assert "Ann" not in str(sent_for_others)
    assert "Cy" not in str(sent_for_others)
    assert sent_for_others[-1][0] == prompt("Bob", 3)


@pytest.mark.parametrize("turns", [1, 2])
def test_another_client_with_the_same_history_puts_no_conversation_in_doubt(turns):
    repair = Repair()
    repair.talk(MONDAY)
    repair.talk(*["Translate into French."] * turns)
    assert repair.send(TUESDAY, *TALK[:3])[0] == MONDAY


def test_the_reminders_of_the_first_message_count_as_system_prompt(repair):
    def message(text, *reminders):
        parts = [*(f"<system-reminder>\n{reminder}\n</system-reminder>" for reminder in reminders), text]
        return {"role": "user", "content": [{"type": repair.dialect.text_part, "text": part} for part in parts]}

    first = repair.send(MONDAY, message("hello", "Files:\na.py", "It is noon."))
    resumed = message("hello", "Files:\na.py\nb.py")
    second = repair.send(MONDAY, resumed, "hi", message("fix it", "It is night."))
    assert second[:2] == first
    assert "It is night." in second[3]
    assert second[3].endswith("  a.py\n- It is noon.\n+ b.py\n</system-reminder>")

    third = repair.send(MONDAY, "hello", *TALK[1:5])
    assert third[:2] == first
    assert third[5].endswith("- Files:\n- a.py\n- b.py\n+ \n</system-reminder>")


def test_a_second_turn_after_another_first_reply_is_another_conversation():
    repair = Repair()
    repair.talk(MONDAY, MONDAY)
    assert repair.send(TUESDAY, "hello", "hey", "fix it")[0] == TUESDAY


@pytest.mark.parametrize("seed", range(4))
def test_the_model_can_always_work_out_the_system_prompt_that_the_client_sent(seed):
    rng = random.Random(seed)
    repair = Repair()
    lines = [f"rule {number}" for number in range(30)]
    said = ["hello"]
    repaired_turns = 0
    for turn in range(80):
        start = rng.randrange(len(lines))
        lines[start : start + rng.randrange(3)] = [f"rule {turn}.{number}" for number in range(rng.randrange(3))]
        if rng.random() < 0.2:  # a retry, an edit or a compaction
            del said[rng.randrange(0, len(said), 2) + 1 :]
            said[-1] = rng.choice([said[-1], f"edit {turn}"])
        else:
            said += [f"reply {turn}", f"question {turn}"]
        prompt = repair.send("\n".join(lines), *said)
        assert as_the_model_reads_it(prompt) == sorted(lines)
        repaired_turns += prompt[0] != "\n".join(lines)
    assert repaired_turns > 40


def test_edits_give_the_new_prompt_exactly_even_where_lines_repeat():
    rng = random.Random(0)
    for _ in range(300):
        old, new = ([["word " * 50, *rng.choices(["", "a", "b"], k=rng.randrange(12))]] for _ in range(2))
        assert edited(old, few_edits(old, new)) == new


def test_only_the_new_items_of_a_long_history_are_parsed(monkeypatch):
    repair = Repair()
    said = [f"message {number}" for number in range(301)]
    repair.send(MONDAY, *said)
    parsed = []
    read_item = turn_reader._read_item
    monkeypatch.setattr(turn_reader, "_read_item", lambda *given: parsed.append(given) or read_item(*given))
    repair.send(TUESDAY, *said, "done", "why")
    assert len(parsed) == 2
