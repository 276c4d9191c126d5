"""Random conversations under templates in the styles of seven families.

Each text is a word that occurs nowhere else, so the labels can be judged from the tokens alone.
"""

import itertools
import json
import random
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest
import transformers

from meshmoe.trainer.data.prepare.chat import ChatEncoder
from meshmoe.trainer.data.prepare.conversations import read_conversation
from meshmoe.trainer.data.prepare.encode import Encoder
from meshmoe.trainer.data.prepare.fields import Fields
from meshmoe.trainer.data.prepare.options import BadRow, Options
from meshmoe.trainer.data.tokenizer import tokenizer_files
from meshmoe.trainer.errors import UserError
from tests.trainer.data.prepare.helpers import chat, make_tokenizer, prepare, write_rows
from tests.trainer.data.prepare.test_chat import labelled_runs

TEMPLATES = Path(__file__).with_name("templates")
NAMES = "begin start end body user assistant tool tool_end call channel return"
SPECIAL = [f"<|{name}|>" for name in NAMES.split()]
EOS = "<|endoftext|>"
WORD = re.compile(r"Q\d+Q")


class Style(NamedTuple):
    stops: tuple[str, ...]  # where a server of that family stops
    reasons: bool = True
    speaks_beside_calls: bool = True
    most_calls: int = 2


STYLES = {
    "qwen3": Style(("<|end|>",)),
    "llama3": Style(("<|end|>", "<|call|>"), False, False, most_calls=1),
    "mistral": Style((EOS,), False, False),
    "deepseek_r1": Style((EOS,), False, False),
    "glm45": Style(("<|user|>", "<|tool|>")),
    "gpt_oss": Style(("<|return|>", "<|call|>"), speaks_beside_calls=False, most_calls=1),
    "gemma": Style(("<|end|>", "<|tool|>")),
}


def tokenizer_of(style):
    tokenizer = make_tokenizer("bpe", (TEMPLATES / f"{style}.jinja").read_text())
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.save("bpe/tokenizer.json")
    return tokenizer


class RandomConversation:
    """A conversation, and the words that must be labelled."""

    def __init__(self, seed, style):
        self.random, self.style, self.numbers = random.Random(seed), style, itertools.count()
        self.messages, self.labelled_words, self.turns = [], [], 0
        if self.chance(0.3):
            self.messages.append({"role": "system", "content": self.text()})
        for _ in range(self.random.randint(1, 3)):
            self.messages.append({"role": "user", "content": self.text()})
            while self.chance(0.35):
                calls = self.answer(self.random.randint(1, style.most_calls))
                if self.chance(0.1):
                    return
                for call in calls:
                    reply = {"role": "tool", "tool_call_id": call["id"], "content": self.text()}
                    self.messages.append(reply)
            self.answer(0)
        if self.chance(0.1):
            self.messages.append({"role": "user", "content": self.text()})

    def chance(self, probability):
        return self.random.random() < probability

    def word(self):
        return f"Q{next(self.numbers)}Q"

    def text(self):
        odd = ["", "", " ", "\n", '"', "\\", "é世", "assistant", "<|end|>", "{{ 1 }}", "a\n\nb"]
        return "".join([self.random.choice(odd), self.word(), self.random.choice(odd)])

    def answer(self, count):
        message = {"role": "assistant", "content": self.text()}
        if count and not (self.style.speaks_beside_calls and self.chance(0.5)):
            message["content"] = self.random.choice([None, ""])
        if self.style.reasons and self.chance(0.5):
            key = self.random.choice(["reasoning_content", "reasoning", "thinking"])
            message[key] = self.text()
        calls = []
        for _ in range(count):
            arguments = {self.word(): self.random.choice([self.text(), 3, [self.text()]])}
            arguments = json.dumps(arguments) if self.chance(0.5) else arguments
            function = {"name": self.word(), "arguments": arguments}
            calls.append(
                {"id": f"id{next(self.numbers)}", "type": "function", "function": function}
            )
        message |= {"tool_calls": calls} if calls else {}
        if self.turns and self.chance(0.15):
            message |= self.random.choice([{"weight": 0}, {"loss": False}])
        else:
            self.labelled_words += WORD.findall(json.dumps(message))
            self.turns += 1
        self.messages.append(message)
        return calls


def encoder():
    options = Options("bpe")
    return ChatEncoder(Encoder(tokenizer_files("bpe"), options).tokenizer, options)


def runs_of(chats, messages):
    conversation = read_conversation({"messages": messages}, Fields(("messages",), True))
    for ids, labelled, *_ in chats.encode(conversation, Counter(), checker=None):
        runs = itertools.groupby(zip(ids, labelled, strict=True), lambda pair: pair[1])
        yield from ([number for number, _ in run] for on, run in runs if on)


def assert_right_labels(runs, sample, tokenizer):
    stops = {tokenizer.token_to_id(stop) for stop in sample.style.stops}
    assert len(runs) == sample.turns
    for run in runs:
        assert run[-1] in stops and not stops & set(run[:-1])
        assert tokenizer.token_to_id("<|tool_end|>") not in run
    text = "".join(tokenizer.decode(run) for run in runs)
    assert Counter(WORD.findall(text)) == Counter(sample.labelled_words)


@pytest.mark.slow
@pytest.mark.parametrize("name", STYLES)
def test_each_trained_turn_is_labelled_once_with_its_stop_token_and_nothing_else_is(name):
    tokenizer, chats = tokenizer_of(name), encoder()
    for seed in range(200):
        sample = RandomConversation(seed, STYLES[name])
        assert_right_labels(list(runs_of(chats, sample.messages)), sample, tokenizer)


@pytest.mark.parametrize("name", ["llama3", "mistral", "deepseek_r1", "gpt_oss"])
def test_what_a_template_cannot_show_is_refused(name):
    tokenizer, chats, refused = tokenizer_of(name), encoder(), 0
    for seed in range(100):
        sample = RandomConversation(seed, Style(STYLES[name].stops))
        try:
            runs = list(runs_of(chats, sample.messages))
        except BadRow as error:
            assert "chat template" in str(error)
            refused += 1
        else:
            assert_right_labels(runs, sample, tokenizer)
    assert 0 < refused < 100


@pytest.mark.parametrize("name", STYLES)
def test_each_document_is_what_transformers_makes_of_the_conversation_so_far(name):
    tokenizer_of(name)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("bpe")
    messages = chat("One?", "Yes.", "Two?", "No.")
    *earlier, full = prepare(write_rows("in.jsonl", [{"messages": messages}]), tokenizer="bpe")
    added = [theirs.convert_tokens_to_ids("<|user|>")] if name == "glm45" else []
    assert full == theirs.apply_chat_template(messages, return_dict=False) + added
    first = theirs.apply_chat_template(messages[:2], return_dict=False)
    assert earlier == ([first] if name == "gpt_oss" else [])


@pytest.mark.parametrize(
    "turn",
    [{"content": "<think>Hm.</think>Yes."}, {"content": "Yes.", "reasoning_content": "Hm."}],
)
def test_reasoning_that_the_template_strips_is_refused_with_the_templates_name(turn):
    tokenizer_of("qwen3")
    write_rows("in.jsonl", [{"messages": [*chat("?"), {"role": "assistant", **turn}]}])
    with pytest.raises(UserError, match=r"line 1 .*deepseek_r1\.jinja does not write all of the"):
        prepare("in.jsonl", f"--chat-template={TEMPLATES}/deepseek_r1.jinja", tokenizer="bpe")


def test_row_variables_and_named_templates_are_used_as_transformers_uses_them():
    tokenizer_of("qwen3")
    Path("bpe/chat_template.jinja").write_text(
        "{{ mood }}" + (TEMPLATES / "qwen3.jinja").read_text()
    )
    Path("bpe/additional_chat_templates").mkdir()
    with_tools = "{{ tools | tojson }}" + (TEMPLATES / "llama3.jinja").read_text()
    Path("bpe/additional_chat_templates/tool_use.jinja").write_text(with_tools)
    messages, function = chat("Hi", "Yes?"), {"name": "dim"}
    rows = [{"chat_template_kwargs": {"mood": "calm"}}, {"functions": [function]}]
    ours = prepare(
        write_rows("in.jsonl", [{"messages": messages} | r for r in rows]), tokenizer="bpe"
    )
    for folder in ("bpe", "out"):
        theirs = transformers.PreTrainedTokenizerFast.from_pretrained(folder).apply_chat_template
        tools = [{"type": "function", "function": function}]
        assert ours == [
            theirs(messages, return_dict=False, **more)
            for more in ({"mood": "calm"}, {"tools": tools})
        ]


def test_every_form_of_a_call_gives_the_same_tokens():
    tokenizer = tokenizer_of("llama3")
    as_object, as_text = ({"name": "dim", "arguments": one} for one in ({"n": 2}, '{"n": 2}'))
    forms = [
        {"tool_calls": [{"type": "function", "function": as_object}]},
        {"tool_calls": [{"type": "function", "function": as_text}]},
        {"tool_calls": json.dumps([as_object])},
        {"function_call": as_text},
    ]
    rows = [{"messages": [*chat("?"), {"role": "assistant", "content": None} | f]} for f in forms]
    prepare(write_rows("in.jsonl", rows), tokenizer="bpe")
    assert labelled_runs(tokenizer) == ['{"name": "dim", "parameters": {"n": 2}}<|call|>'] * 4
