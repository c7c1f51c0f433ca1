"""The sandbox that chat templates run in, and the bytes of each token."""

import pytest
from tokenizers import Tokenizer as Raw
from tokenizers import decoders, models, normalizers

from dspark._text import sandbox
from dspark._text.chat import ChatTemplate
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument


def render(template, conversation="Hi"):
    return ChatTemplate(template, {}).render(conversation, None, {})


def doubling(start, step, end="ns.x | length"):
    loop = "{% for _ in range(99) %}{% set ns.x = " + step + " %}{% endfor %}"
    return "{% set ns = namespace(x=" + start + ") %}" + loop + "{{ " + end + " }}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "refuses this conversation: roles must alternate"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ 'a'.index('b') }}", "substring not found"),
        ("{{ range(10 ** 9) }}", "Range too big"),
        ("{{ nothing | tojson }}", "not JSON serializable"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{% include 'other' %}", "no loader"),
        ("{% for %}", "not valid Jinja"),
        ("{{ messages | unheard_of }}", "not valid Jinja"),
        ("{{ " + "(" * 999 + "1" + ")" * 999 + " }}", "not valid Jinja"),
        ("a" * 2**19, "the limit is 262144"),
    ],
    ids=lambda value: value[:40],
)
def test_whatever_a_template_raises_is_one_error(template, message):
    with pytest.raises(InvalidArgument, match=message):
        render(template)


def test_a_template_that_loops_is_refused_at_the_stated_limit():
    with pytest.raises(InvalidArgument, match="does not finish: the limit is 1048576 steps"):
        render("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}")


@pytest.mark.parametrize(
    "template",
    [
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for a in [1] recursive %}{% if loop.depth < 5 %}{{ loop(range(99999)) }}{% endif %}{% endfor %}",
        "{% for a in range(999) %}{{ range(99999) | reject | list | length }}{% endfor %}",
        "{% for a in range(9999) %}" + "a" * 9999 + "{% endfor %}",
        "{% set x %}{% for a in range(9999) %}" + "a" * 9999 + "{% endfor %}{% endset %}",
        "{{ 'a' * 10 ** 12 }}",
        "{{ [0] * 10 ** 12 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(10 ** 12) }}",
        "{{ 'a'.ljust(10 ** 12) }}",
        "{{ '%999999999999s' % 'a' }}",
        "{{ '{:>999999999999}'.format('a') }}",
        "{{ ('a' * 10 ** 6).replace('a', 'b' * 10 ** 6) }}",
        "{{ ('a' * 10 ** 6) | join('b' * 10 ** 6) }}",
        "{{ ('b' * 10 ** 6).join('a' * 10 ** 6) }}",
        "{{ messages | tojson(indent=10 ** 12) }}",
        doubling("'a'", "ns.x ~ ns.x"),
        doubling("'a'", "ns.x + ns.x"),
        doubling("[1]", "ns.x + ns.x"),
        doubling("3", "ns.x * ns.x"),
        doubling("[]", "[ns.x, ns.x]", "ns.x"),
        doubling("[]", "[ns.x, ns.x]", "ns.x | tojson"),
    ],
    ids=lambda value: value[-60:],
)
def test_a_template_that_explodes_is_refused(template, monkeypatch):
    monkeypatch.setattr(sandbox, "MAX_STEPS", 2**16)
    with pytest.raises(InvalidArgument, match="the limit is"):
        render(template)


def test_a_long_conversation_may_take_quadratic_work():
    template = "{% for m in messages %}{% for _ in range(loop.index) %}{% endfor %}{{ m.content }}{% endfor %}"
    assert render(template, [{"role": "user", "content": "a"}] * 1500) == "a" * 1500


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


def test_pieces_that_mark_the_end_of_a_word():
    raw = Raw(models.BPE({"a": 0, "a</w>": 1}, [], end_of_word_suffix="</w>"))
    raw.decoder = decoders.BPEDecoder()
    assert Tokenizer.wrap(raw).pieces == [b"a", b"a "]
