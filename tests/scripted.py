"""A model that says what it is told to, under small chat templates that write calls as each family does."""

import numpy as np
import tokenizer_layouts as layouts
from tokenizers import AddedToken
from toys import FLAT_COST, TableTarget

import dspark
from dspark._text.chat import ChatTemplate

_TURNS = """{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}
{%- for m in messages %}<s>{{ m.role }}:{{ m.content }}CALLS</s>{% endfor %}
{%- if add_generation_prompt %}<s>assistant:OPENING{% endif %}"""
_EACH_CALL = "{% for call in m.tool_calls or [] %}{% set f = call.function %}BODY{% endfor %}"
_JSON = '{"name": "{{ f.name }}", "KEY": {{ f.arguments | tojson }} }'
_HERMES = _EACH_CALL.replace("BODY", "<tool_call>\n" + _JSON.replace("KEY", "arguments") + "\n</tool_call>")
_EACH_ARGUMENT = "{% for key, value in f.arguments.items() %}BODY{% endfor %}"


def _each_call(start, argument, end):
    return _EACH_CALL.replace("BODY", start + _EACH_ARGUMENT.replace("BODY", argument) + end)


_XML = _each_call(
    "<tool_call>\n<function={{ f.name }}>\n",
    "<parameter={{ key }}>\n{{ value }}\n</parameter>\n",
    "</function>\n</tool_call>",
)
_GEMMA = _each_call(
    "<|tool_call>call:{{ f.name }}{{ '{' }}",
    """{{ key }}:{{ '<|"|>' ~ value ~ '<|"|>' if value is string else value }}{{ '' if loop.last else ',' }}""",
    "}<tool_call|>",
)
_PYTHON = _each_call(
    "<|tool_call_start|>[{{ f.name }}(",
    "{{ key }}={{ value | tojson }}{{ '' if loop.last else ', ' }}",
    ")]<|tool_call_end|>",
)
_NAMED = _EACH_CALL.replace("BODY", "[TOOL_CALLS]{{ f.name }}ID[ARGS]{{ f.arguments | tojson }}")


def _template(calls, opening=""):
    return _TURNS.replace("CALLS", calls).replace("OPENING", opening)


TEMPLATES = {
    "hermes": _template(_HERMES, "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"),
    "always thinking": _template(_HERMES, "<think>\n"),
    "llama": _template(_EACH_CALL.replace("BODY", _JSON.replace("KEY", "parameters"))),
    "mistral": _template(_EACH_CALL.replace("BODY", "[TOOL_CALLS][" + _JSON.replace("KEY", "arguments") + "]")),
    "xml": _template(_XML),
    "ministral": _template(_NAMED.replace("ID", "") + "{% if m.thinking %}[THINK]{{ m.thinking }}[/THINK]{% endif %}"),
    "mistral with ids": _template(_NAMED.replace("ID", "[CALL_ID]{{ call.id }}")),
    "gemma": _template(_GEMMA, "{% if enable_thinking is false %}<|channel>thought\n<channel|>{% endif %}"),
    "lfm": _template(_PYTHON),
    "lfm without calls": "{% if tools %}List of tools: [{% endif %}" + _template(""),
    "unknown": _template(_EACH_CALL.replace("BODY", "<tool_call>{{ f.name }}<arg>{{ f.arguments }}</arg></tool_call>")),
}
_FAMILY_TAGS = {
    "ministral": ["[ARGS]", "[THINK]", "[/THINK]"],
    "mistral with ids": ["[ARGS]", "[CALL_ID]"],
    "gemma": ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"],
    **dict.fromkeys(("lfm", "lfm without calls"), ("<|tool_call_start|>", "<|tool_call_end|>")),
}
TIDE = {
    "type": "function",
    "function": {
        "name": "tide",
        "parameters": {"type": "object", "properties": {"port": {"enum": ["Oslo", "Hull"]}}, "required": ["port"]},
    },
}
MOON = {"type": "function", "function": {"name": "moon"}}
TWO_CALLS = {
    "xml": "<think>\nAsk.\n</think>\n\n<tool_call>\n<function=tide>\n<parameter=port>\nOslo\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=moon>\n</function>\n</tool_call>",
    "ministral": '[THINK]Ask.[/THINK][TOOL_CALLS]tide[ARGS]{"port": "Oslo"}[TOOL_CALLS]moon[ARGS]{}',
    "mistral with ids": '<think>Ask.</think>\n\n[TOOL_CALLS]tide[CALL_ID]a1b2c3d4e[ARGS]{"port": "Oslo"}'
    "[TOOL_CALLS]moon[ARGS]{}",
    "gemma": '<|channel>thought\nAsk.\n<channel|><|tool_call>call:tide{port:<|"|>Oslo<|"|>}<tool_call|>'
    "<|tool_call>call:moon{}<tool_call|>",
    **dict.fromkeys(
        ("lfm", "lfm without calls"),
        '<think>Ask.</think>\n\n<|tool_call_start|>[tide(port="Oslo"), moon()]<|tool_call_end|>',
    ),
}
"""Under each of these templates, this is how a model reasons "Ask.", and then calls `TIDE` for Oslo, and `MOON`."""


class ScriptedTarget(TableTarget):
    """Its likeliest token is the next of `script`, and after that the end token. The rest are about equally likely."""

    def __init__(self, raw):
        super().__init__(np.zeros(raw.get_vocab_size()), 4096)
        self.raw, self.script, self.prompt_lengths = raw, "", {}

    def forward(self, segments, layer_ids):
        _, features = super().forward(segments, layer_ids)
        script, rows = [*self.raw.encode(self.script).ids, self.raw.token_to_id("</s>")], []
        for segment in segments:
            end = segment.start + len(segment.tokens)
            for length in range(end - segment.logit_rows + 1, end + 1):
                written = length - self.prompt_lengths.setdefault(segment.request, end)
                rows.append(np.random.default_rng(written).normal(size=self.vocab_size).astype(np.float32))
                rows[-1][script[min(written, len(script) - 1)]] = 40
        return np.array(rows, np.float32).reshape(-1, self.vocab_size), features


def scripted(template="hermes", *, has_tags=True, **options):
    """Returns an LLM, and its target, whose `script` the test sets. Without `has_tags`, most tags are plain text."""
    raw = layouts.byte_level()
    # Families differ in whether these tags are special tokens, which the text would otherwise leave out.
    raw.add_special_tokens(["[TOOL_CALLS]", "<tool_call>"])
    raw.add_tokens([AddedToken("</tool_call>", normalized=False)])
    if has_tags:
        raw.add_special_tokens(list(_FAMILY_TAGS.get(template, ())))
    tokenizer = dspark._text.tokenizer.Tokenizer.wrap(raw)
    tokenizer.template, tokenizer.end_tokens = ChatTemplate(TEMPLATES[template], {}), [raw.token_to_id("</s>")]
    target = ScriptedTarget(raw)
    return dspark.LLM(
        target, tokenizer=tokenizer, drafter="copy", schedule="fixed:9", cost=FLAT_COST, **options
    ), target
