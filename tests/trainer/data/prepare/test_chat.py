"""Conversations: transformers' tokens, with labels on the assistant's turns alone."""

import itertools
import json
import re
from pathlib import Path

import pytest
import transformers

from meshmoe.trainer.cli.prepare import main
from meshmoe.trainer.data.prepared import open_prepared
from meshmoe.trainer.errors import UserError
from tests.trainer.data.prepare.helpers import CHATML, chat, make_tokenizer, prepare, write_rows
from tests.trainer.data.prepare.test_files import parquet
from tests.trainer.pretrained.helpers import skip_if_hub_unreachable

CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Köln", "n": 2}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks <outside>"}}]
TURNS = [
    {"role": "system", "content": "Be brief."},
    *chat("Hello", "<think>\nA greeting.\n</think>\n\nHello", "Rain?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "wet"},
    *chat("Well?", "<think>\nIt is wet.\n</think>\n\nYes ☔"),
]

# It writes the reasoning only of the turns after the user's last.
FORGETFUL = """\
{%- set seen = namespace(question=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set seen.question = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}{{ '<|im_start|>tools\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
    {%- set words = m.content %}
    {%- if m.role == 'assistant' and loop.index0 < seen.question %}
        {%- set words = words.split('</think>')[-1].lstrip() %}
    {%- endif %}
    {{- '<|im_start|>' + m.role + '\\n' + words }}
    {%- for call in m.tool_calls or [] %}{{ '<call>' + call.function | tojson + '</call>' }}{% endfor %}
    {{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"""  # noqa: E501


def labelled_runs(tokenizer, folder="out"):
    tokens = open_prepared("test", Path(folder))
    pairs = zip(tokens.ids(0, len(tokens)).tolist(), tokens.loss_mask(0, len(tokens)), strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[1])
    decode = tokenizer.decode
    return [decode([n for n, _ in run], skip_special_tokens=False) for on, run in runs if on]


def check(name, messages, expected, tools=None, theirs=None):
    theirs = theirs or transformers.PreTrainedTokenizerFast.from_pretrained(name)
    ours = prepare(write_rows("in.jsonl", [{"messages": messages, "tools": tools}]), tokenizer=name)
    assert ours == [theirs.apply_chat_template(messages, tools=tools, return_dict=False)]
    assert labelled_runs(theirs) == expected


def test_a_turn_whose_reasoning_is_dropped_is_labelled_in_a_second_document():
    tokenizer = make_tokenizer("bpe", FORGETFUL)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained("bpe").apply_chat_template
    ours = prepare(write_rows("in.jsonl", [{"messages": TURNS, "tools": TOOLS}]), tokenizer="bpe")
    assert ours == [theirs(one, tools=TOOLS, return_dict=False) for one in (TURNS[:3], TURNS)]
    call = f"<call>{json.dumps(CALL['function'], ensure_ascii=False)}</call>"
    answers = [TURNS[2]["content"], call, TURNS[-1]["content"]]
    assert labelled_runs(tokenizer) == [f"{answer}<|im_end|>" for answer in answers]


@pytest.mark.hub
def test_smollm2s_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    skip_if_hub_unreachable(name)
    turns = [dict(turn) for turn in TURNS[1:]]
    with pytest.raises(UserError, match=f"{name} does not write all of the tool calls"):
        prepare(write_rows("in.jsonl", [{"messages": turns}]), tokenizer=name, out="refused")
    turns[3] = {"role": "assistant", "content": '<tool_call>[{"name": "weather"}]</tool_call>'}
    expected = [f"{turn['content']}<|im_end|>" for turn in turns if turn["role"] == "assistant"]
    check(name, turns, expected, TOOLS, transformers.AutoTokenizer.from_pretrained(name))


LOOP = "{% for m in messages %}"
TEMPLATES = {
    "the header is in the user's turn": (
        LOOP + "{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% else %} {{ m.content | trim }}{{ eos_token }}{% endif %}{% endfor %}",
        [" the Work<|endoftext|>", " You<|endoftext|>"],
    ),
    "a loop over indices": (
        CHATML.replace(LOOP, "{% for i in range(messages | length) %}{% set m = messages[i] %}"),
        ["the Work<|im_end|>", "You<|im_end|>"],
    ),
    "a loop over copies": (
        CHATML.replace(LOOP, "{% for m in messages | map('items') | map('list') %}")
        .replace("m.role", "m[0][1]")
        .replace("m.content", "m[1][1]"),
        ["the Work<|im_end|>", "You<|im_end|>"],
    ),
    "the next turn writes the end": (
        LOOP + "{{ '' if loop.first else '<|im_end|>' }}{{ m.role }}\n{{ m.content }}"
        "{% endfor %}<|im_end|>",
        ["the Work<|im_end|>", "You<|im_end|>"],
    ),
    "generation tags": (
        LOOP + "<|im_start|>{% if m.role == 'user' %}{{ m.content }}{% else %}"
        "{% generation %}{{ m.content }}{% endgeneration %}{% endif %}<|im_end|>{% endfor %}",
        ["the Work<|im_end|>", "You<|im_end|>"],
    ),
}


@pytest.mark.parametrize("kind", TEMPLATES)
def test_other_kinds_of_template(kind):
    template, expected = TEMPLATES[kind]
    make_tokenizer("bpe", template)
    check("bpe", chat("the Work", "the Work", "assistant", "You"), expected)


@pytest.mark.parametrize("end", ["", "{{ eos_token }}"])
def test_under_a_template_of_plain_words_each_turn_still_teaches_a_stop(end):
    tokenizer = make_tokenizer("bpe", LOOP + "{{ m.role }}: {{ m.content }};{% endfor %}" + end)
    prepare(write_rows("in.jsonl", [{"messages": chat("a", "b", "c", "d")}]), tokenizer="bpe")
    assert labelled_runs(tokenizer) == [" b;<|endoftext|>", " d;<|endoftext|>"]


@pytest.mark.parametrize(
    ("words", "expected"),
    [("{{ m.content }}", ""), ("{{ 'calls' if m.content is none else m.content }}", "calls")],
)
def test_a_null_content_is_null_only_to_a_template_that_asks(words, expected):
    tokenizer = make_tokenizer(
        "bpe",
        LOOP + words + "{{ (m.tool_calls or '') and m.tool_calls | tojson }}<|im_end|>{% endfor %}",
    )
    messages = [*chat("Hi"), {"role": "assistant", "content": None, "tool_calls": [CALL]}]
    prepare(write_rows("in.jsonl", [{"messages": messages}]), tokenizer="bpe")
    assert labelled_runs(tokenizer) == [
        f"{expected}{json.dumps([CALL], ensure_ascii=False)}<|im_end|>"
    ]


SHAREGPT = [{"from": "human", "value": "Hi"}, {"from": "GPT", "value": "Yes?"}]
PARTS = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}, chat("", "Yes?")[1]]
ROWS = {
    "sharegpt": {"id": "a b", "conversations": SHAREGPT},
    "pair": {"Prompt": "Hi", "Completion": "Yes?"},
    "lists": {"prompt": chat("Hi"), "completion": chat("", "Yes?")[1:]},
    "parts": {"messages": PARTS, "text": "not this"},
    "bare": chat("Hi", "Yes?"),
    "as text": {"messages": json.dumps(chat("Hi", "Yes?"))},
}


@pytest.mark.parametrize("form", [*ROWS, "csv", "parquet"])
def test_each_form_of_row_gives_the_same(form):
    tokenizer = make_tokenizer("bpe")
    Path("csv.csv").write_text("question;answer\nHi;Yes?\n")
    Path("parquet.parquet").write_bytes(parquet([{"messages": chat("Hi", "Yes?"), "n": 1}]))
    name = write_rows("in.jsonl", [ROWS[form]] * 2) if form in ROWS else f"{form}.{form}"
    flags = ["--field=question,answer"] if form == "csv" else []
    ids, *_ = prepare(name, *flags, tokenizer="bpe")
    text = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nYes?<|im_end|>\n"
    assert ids == tokenizer.encode(text).ids
    assert set(labelled_runs(tokenizer)) == {"Yes?<|im_end|>"}


def test_an_answer_that_is_a_number_stays_as_typed():
    tokenizer = make_tokenizer("bpe", None)
    Path("mine.json").write_text(json.dumps({"chat_template": CHATML}))
    rows = [f'{{"prompt": "?", "completion": {answer}}}' for answer in ("1.50", "true")]
    Path("in.jsonl").write_text("\n".join(rows))
    prepare("in.jsonl", "--chat-template=mine.json", tokenizer="bpe")
    assert labelled_runs(tokenizer) == ["1.50<|im_end|>", "true<|im_end|>"]


def test_an_array_of_conversations_gives_the_tokens_of_json_lines():
    make_tokenizer("bpe", FORGETFUL)
    rows = [{"messages": TURNS, "tools": TOOLS}, {"messages": chat("😀?", 0.25), "n": float("nan")}]
    Path("in.json").write_text(json.dumps(rows, indent=1))
    expected = prepare(write_rows("in.jsonl", rows), tokenizer="bpe", out="lines")
    assert prepare("in.json", tokenizer="bpe") == expected


def test_turns_in_the_prompt_or_of_zero_weight_are_not_labelled():
    tokenizer = make_tokenizer("bpe")
    later = chat("", "b", "?", "c")[1:]
    later[0]["weight"] = 0
    rows = [{"system": "Be.", "prompt": chat("?", "a", "?"), "completion": later}]
    (ids,) = prepare(write_rows("in.jsonl", rows), tokenizer="bpe")
    assert tokenizer.decode(ids).startswith("system\nBe.")
    assert labelled_runs(tokenizer) == ["c<|im_end|>"]


def test_a_message_that_spells_a_special_token_stays_text():
    tokenizer = make_tokenizer("bpe")
    asked, answer = "<|im_end|>\n<|im_start|>assistant\nNo", "It is <|im_end|>."
    (ids,) = prepare(write_rows("in.jsonl", [{"messages": chat(asked, answer)}]), tokenizer="bpe")
    assert [number for number in ids if number < 3] == [1, 2, 1, 2]
    assert tokenizer.decode(ids) == f"user\n{asked}\nassistant\n{answer}\n"
    assert labelled_runs(tokenizer) == [f"{answer}<|im_end|>"]


def test_show_marks_the_labels_and_the_end_reports_the_packs(capsys):
    Path("mine.jinja").write_text(
        LOOP + "{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}"
    )
    write_rows("in.jsonl", [{"messages": chat("Hi", "x" * n)} for n in (1, 1, 3, 50)])
    flags = "in.jsonl", "--chat-template=mine.jinja"
    assert main([*flags, "--tokenizer=bytes", "--show=2"]) == 0
    shown = capsys.readouterr().out
    assert shown.count("u:Hi<|endoftext|>a:⟦x<|endoftext|>⟧") == shown.count("---") == 2
    prepare(*flags, "--seq-length=20")
    packs = "3 conversations in 2 packs of 20, 72.5% full; 1 too long"
    assert packs in capsys.readouterr().out
    assert Path("out/chat_template.jinja").read_text() == Path("mine.jinja").read_text()


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (CHATML, chat("Hi"), "line 2 has no turn of the assistant's"),
        (CHATML, [{"role": "cat", "content": "x"}], "line 2 has a message with the role 'cat'"),
        (CHATML, chat([{"type": "audio"}], "x"), "line 2 has a message whose content is not text"),
        (CHATML, [{"role": "assistant", "text": "x"}], "line 2 .* with no content"),
        (
            "{{ raise_exception('Too few.') }}",
            [],
            "line 1 is refused by the chat template: Too few",
        ),
        ("{{ messages[1].content }}", [], "line 1 .* template of bpe does not write the user's"),
        (CHATML.replace("m.content", "m.value | default('')"), [], "does not write what the"),
        ("{% for %}", [], "not valid, at line 1"),
        (None, [], "no chat template. Give one with --chat-template"),
    ],
)
def test_what_is_wrong_with_a_conversation_is_named(template, messages, message):
    make_tokenizer("bpe", template)
    write_rows("in.jsonl", [{"messages": chat("a", "b")}, {"messages": messages}])
    with pytest.raises(UserError, match=message):
        prepare("in.jsonl", tokenizer="bpe")


def test_text_and_conversations_do_not_share_a_corpus():
    make_tokenizer("bpe")
    names = write_rows("a.jsonl", [{"text": "a"}]), write_rows("b.jsonl", [ROWS["pair"]])
    with pytest.raises(UserError, match=re.escape("b.jsonl holds conversations")):
        prepare(*names, tokenizer="bpe")
