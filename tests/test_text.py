"""Tokenizing and chat templates, against transformers."""

import pytest
import transformers
from tokenizers import Tokenizer as Raw
from tokenizers import decoders, models, normalizers

from dspark._text import Tokenizer

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Héllo <b>😀</b>"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "  Again?\n"},
]
TOOLS = [{"type": "function", "function": {"name": "zoné", "description": "a < b", "parameters": {}}}]
TEMPLATE = """{{ bos_token }}
{% if tools %}
    {% for tool in tools %}{{ tool | tojson }}{{ tool | tojson(indent=2) }}{% endfor %}
{% endif %}
{% for message in messages %}
    {% if message.role == 'system' %}{% continue %}{% endif %}
    {% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{% if add_generation_prompt and enable_thinking is false %}<think></think>{% endif %}{{ strftime_now('%Y') }}
"""


@pytest.mark.parametrize("template", [None, TEMPLATE])
def test_chat_templates_render_as_in_transformers(smol_folder, tmp_path, template):
    reference = transformers.AutoTokenizer.from_pretrained(smol_folder)
    reference.chat_template = template or reference.chat_template
    reference.save_pretrained(tmp_path)
    for chat in (CHAT, CHAT[1:2]):
        expected = reference.apply_chat_template(chat, tools=TOOLS, add_generation_prompt=True, enable_thinking=False)
        for ours in (Tokenizer.read(tmp_path if template else smol_folder), Tokenizer.wrap(reference)):
            assert ours.encode_chat(chat, TOOLS, {"enable_thinking": False}) == expected["input_ids"]


@pytest.mark.parametrize(
    ("template", "message"),
    [("{{ messages.__class__.__mro__ }}", "unsafe"), ("{{ raise_exception('roles must alternate') }}", "alternate")],
)
def test_a_template_is_sandboxed_and_may_refuse(smol_folder, template, message):
    with pytest.raises(ValueError, match=message):
        Tokenizer((smol_folder / "tokenizer.json").read_text("utf-8"), template, {}).encode_chat("Hi")


def test_byte_level_pieces_join_to_the_text(smol_folder):
    tokenizer, text = Tokenizer.read(smol_folder), "naïve 😀\n\t日本語  <|im_end|> x"
    assert b"".join(tokenizer.pieces[token] for token in tokenizer.encode(text)) == text.encode()


def test_sentencepiece_pieces_keep_their_spaces_and_bytes():
    raw = Raw(models.BPE({"▁": 0, "a": 1, "▁a": 2, "<0xC3>": 3, "<0xA9>": 4}, [("▁", "a")], byte_fallback=True))
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    raw.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    assert Tokenizer.wrap(raw).pieces == [b" ", b"a", b" a", b"\xc3", b"\xa9"]
