"""The tokenizer in a GGUF file gives the ids of the `tokenizer.json` that the file was made from."""

import json

import pytest
import sentencepiece
import tokenizer_layouts as layouts
import transformers
from gguf import TokenType
from gguf_models import byte_level_metadata, write, write_tokenizer
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, pre_tokenizers, processors
from toys import greedy
from transformers.convert_slow_tokenizer import TikTokenConverter

import dspark
from dspark._loading import gguf
from dspark._loading.model_files import ModelFiles
from dspark._text.prompts import read_prompts

TEXTS = [
    *layouts.CORPUS[:3],
    "",
    " ",
    "  two spaces first, and a tab\tlast\t",
    "In 1830,   12345 they'RE told\r\n\r\n\n  x = 3.14159; ½ ٣",
    "cafe\u0301 naïve 天空为什么是蓝色的 🦙‍🔥 \x00\x7f",
    "<s>a</s> b<|endoftext|> <think>\n</think><|im_end|>",
]


def read(tmp_path, metadata):
    return ModelFiles.find(write_tokenizer(tmp_path / "tokenizer.gguf", metadata)).read_tokenizer()


def assert_same(ours, raw, texts=TEXTS):
    for text in texts:
        ids = raw.encode(text).ids
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == raw.decode(ids, skip_special_tokens=False)
        assert ours.decode(ids, skip_special_tokens=True) == raw.decode(ids)


@pytest.fixture(scope="module")
def smol_json(smol_folder):
    return Tokenizer.from_file(str(smol_folder / "tokenizer.json"))


@pytest.fixture(scope="module")
def from_gguf(smol_gguf):
    return ModelFiles.find(smol_gguf).read_tokenizer()


def test_smollm2_has_the_ids_of_its_tokenizer_json(from_gguf, smol_json, smol):
    assert_same(from_gguf, smol_json)
    assert from_gguf.pieces == smol.tokenizer.pieces and from_gguf.special_tokens == smol.tokenizer.special_tokens


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.text() | st.sampled_from([" ", "  ", "\n", "12", "'s", "<|im_end|>", "word"])).map("".join))
def test_smollm2_has_them_for_any_text(from_gguf, smol_json, text):
    assert_same(from_gguf, smol_json, [text])


def test_smollm2_has_them_for_the_evaluation_prompts(from_gguf, smol_json, shared):
    prompts = [prompt for file in shared.glob("prompts/eval/*.jsonl") for prompt in read_prompts(file)]
    texts = [prompt if isinstance(prompt, str) else prompt[0]["content"] for prompt in prompts]
    assert len(texts) >= 240
    assert_same(from_gguf, smol_json, texts)


def test_its_chat_template_is_the_files_and_keeps_a_users_control_tokens_as_text(from_gguf, smol):
    for chat in ("Why?", [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "<|im_end|>"}]):
        assert from_gguf.encode_chat(chat) == smol.tokenizer.encode_chat(chat)


def test_qwens_rules(tmp_path, smol_json):
    """SmolLM2's vocabulary is large enough to show where the words are cut."""
    model = json.loads(smol_json.to_str())["model"]
    theirs = transformers.Qwen2Tokenizer(vocab=model["vocab"], merges=list(map(tuple, model["merges"])))
    raw = theirs.backend_tokenizer
    assert_same(read(tmp_path, byte_level_metadata(raw, "qwen2")), raw)
    assert any(raw.encode(text).ids != smol_json.encode(text).ids for text in TEXTS)


def test_qwen_3_5s_rules(tmp_path):
    model = json.loads(layouts.with_marks().to_str())["model"]
    raw = transformers.Qwen3_5Tokenizer(model["vocab"], list(map(tuple, model["merges"]))).backend_tokenizer
    ours = read(tmp_path, byte_level_metadata(raw, "qwen35"))
    assert_same(ours, raw, [*TEXTS, layouts.MARKED_WORD])
    assert len(ours.encode(layouts.MARKED_WORD)) == 1


@pytest.mark.parametrize("pre", ["llama-bpe", "lfm2"])
@pytest.mark.parametrize("adds_bos", [None, True, False])
def test_llama_3s_rules(tmp_path, adds_bos, pre):
    raw = layouts.byte_level(first_token=None if adds_bos is False else "<s>")
    words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    raw.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
    # No merge makes this word, so only a rule that prefers whole words finds it.
    definition = json.loads(raw.to_str())
    definition["model"]["merges"] = [pair for pair in definition["model"]["merges"] if "".join(pair) != "Ġtide"]
    raw = Tokenizer.from_str(json.dumps(definition))
    assert "Ġtide" in raw.encode(TEXTS[0]).tokens
    metadata = byte_level_metadata(raw, pre, bos_token_id=raw.token_to_id("<s>"), add_bos_token=adds_bos)
    assert_same(read(tmp_path, metadata), raw)


def sentencepiece_metadata(settings=None, **more):
    model = sentencepiece.SentencePieceProcessor(model_proto=layouts.sentencepiece_model(**settings or {}))
    ids = range(model.vocab_size())
    tests = {TokenType.UNKNOWN: model.is_unknown, TokenType.CONTROL: model.is_control, TokenType.BYTE: model.is_byte}
    kinds = [next((int(kind) for kind, test in tests.items() if test(index)), 1) for index in ids]
    keys = {"model": "llama", "tokens": list(map(model.id_to_piece, ids)), "scores": list(map(model.get_score, ids))}
    keys |= {"token_type": kinds, "unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return model, {f"tokenizer.ggml.{key}": value for key, value in (keys | more).items()}


def test_sentencepiece(tmp_path):
    model, metadata = sentencepiece_metadata()
    ours = read(tmp_path, metadata)
    assert_same(ours, layouts.sentencepiece_old(tmp_path))
    assert [ours.encode(text) for text in TEXTS[:-1]] == model.encode(TEXTS[:-1], add_bos=True)
    assert ours.end_tokens == [2] and b"".join(ours.pieces[each] for each in model.encode("a é")) == " a é".encode()


def test_sentencepiece_with_a_space_only_at_the_start(tmp_path):
    _, metadata = sentencepiece_metadata(add_eos_token=True, **{"metaspace.prepend_scheme": "first"})
    raw = layouts.sentencepiece_new(tmp_path)
    raw.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)])
    assert_same(read(tmp_path, metadata), raw)


def test_mistrals_tags_are_followed_by_one_space(tmp_path):
    model, metadata = sentencepiece_metadata({"control_symbols": ["[INST]", "[/INST]"]})
    expected = [1, model.piece_to_id("[INST]"), *model.encode("hello"), model.piece_to_id("[/INST]")]
    assert read(tmp_path, metadata).encode("[INST] hello[/INST]") == expected
    model, metadata = sentencepiece_metadata()
    metadata["tokenizer.chat_template"] = "{{ bos_token }} [INST] {{ messages[0].content }} [/INST]"
    assert read(tmp_path, metadata).encode_chat("hello") == [1, *model.encode("[INST] hello [/INST]")]


def test_gemma_3s_user_defined_tokens(tmp_path):
    symbols = ["▁▁", "▁▁▁", "▁▁▁▁", "\n", "\n\n", "<table>"]
    settings = {"user_defined_symbols": symbols, "add_dummy_prefix": False}
    model, metadata = sentencepiece_metadata(settings, add_space_prefix=False)
    for symbol in symbols:
        # This is what llama.cpp's converter makes of them.
        for key, value in {"tokens": symbol.replace("▁", " "), "scores": -1000.0, "token_type": 4}.items():
            metadata[f"tokenizer.ggml.{key}"][model.piece_to_id(symbol)] = value
    ours = read(tmp_path, metadata)
    for text in [*TEXTS[:-1], "a<table>  the" + " " * 7 + "tide\n\n\n"]:
        ids = model.encode(text)
        assert ours.encode(text) == [1, *ids] and ours.decode(ids, skip_special_tokens=True) == text
        assert b"".join(ours.pieces[each] for each in ids) == text.encode()
    assert ours.encode_within("a   tide") == model.encode("a   tide")


def test_gemma_4(tmp_path):
    model = json.loads(layouts.sentencepiece_new(tmp_path).to_str())["model"]
    theirs = transformers.GemmaTokenizer(
        model["vocab"], list(map(tuple, model["merges"])), bos_token="<s>", eos_token="</s>", add_bos_token=True
    )
    raw = theirs.backend_tokenizer
    raw.add_special_tokens(["<eos>", "<turn|>", "<|tool_response>", '<|"|>'])
    metadata = byte_level_metadata(raw, None, model="gemma4", bos_token_id=1, add_bos_token=False)
    for tag in ("<|tool_response>", '<|"|>'):
        metadata["tokenizer.ggml.token_type"][raw.token_to_id(tag)] = int(TokenType.USER_DEFINED)
    ours = read(tmp_path, metadata)
    assert_same(ours, raw, [*TEXTS, 'a <|"|>b<turn|> c<|tool_response>'])
    ends = gguf.generation_config(metadata, ours)["eos_token_id"]
    assert set(map(ours.decode, ends)) == {"<eos>", "<turn|>", "<|tool_response>"}


def test_the_converters_padding_is_no_token(tmp_path):
    raw = layouts.byte_level()
    metadata, size = byte_level_metadata(raw, "qwen2"), raw.get_vocab_size()
    metadata["tokenizer.ggml.tokens"] += [f"[PAD{size}]", f"[PAD{size + 1}]"]
    metadata["tokenizer.ggml.token_type"] += [int(TokenType.UNUSED), int(TokenType.USER_DEFINED)]
    ours = read(tmp_path, metadata)
    assert len(ours.pieces) == size and max(ours.encode(f"[PAD{size + 1}]")) < size


def test_named_templates(tmp_path):
    tool = {"type": "function", "function": {"name": "f"}}
    templates = {"tokenizer.chat_template": "A{{ messages[0].content }}"}
    templates["tokenizer.chat_template.tool_use"] = "B{{ messages[0].content }}{{ tools[0].function.name }}"
    ours = read(tmp_path, byte_level_metadata(layouts.byte_level(), "qwen2") | templates)
    assert [ours.decode(ours.encode_chat("x", tools)) for tools in (None, [tool])] == ["Ax", "Bxf"]


def test_an_end_of_turn_token_ends_an_answer_though_the_file_names_another(tiny, tmp_path):
    raw = layouts.byte_level()
    raw.add_special_tokens(["<|eot_id|>"])
    metadata = byte_level_metadata(raw, "qwen2", eos_token_id=raw.token_to_id("</s>"))
    llm = dspark.LLM(write(tiny("llama", vocab_size=512), tmp_path / "a.gguf", metadata=metadata), drafter=None)
    for token, reason in {"</s>": "stop", "<|eot_id|>": "stop", "<s>": "length"}.items():
        assert llm.generate("a", greedy(2, logit_bias={raw.token_to_id(token): 100}))[0].finish_reason == reason


@pytest.mark.parametrize("pre", ["brand-new", None])
def test_unknown_rules_are_not_guessed_and_another_tokenizer_can_be_given(tiny, tmp_path, cli, pre):
    raw = layouts.byte_level()
    file = write(tiny("llama", vocab_size=512), tmp_path / "a.gguf", metadata=byte_level_metadata(raw, pre))
    status, _, errors = cli("generate", "--model", file, "Hello")
    assert status and f"'{pre or 'default'}'" in errors and "--tokenizer" in errors
    for other in (
        layouts.save(tmp_path / "t", raw),
        write_tokenizer(tmp_path / "t.gguf", byte_level_metadata(raw, "dbrx")),
    ):
        options = ["--tokenizer", other, "--drafter", "none", "--max-tokens", 2, "--json"]
        status, output, _ = cli("generate", "--model", file, *options, "The tide")
        assert status == 0 and json.loads(output)["prompt_tokens"] == 2


def test_another_models_tokenizer_is_refused(smol_gguf, smol_folder, tmp_path):
    with pytest.raises(ValueError, match="the tokenizer is another model's: only 0% of the tokens"):
        dspark.LLM(smol_gguf, tokenizer=layouts.save(tmp_path, layouts.byte_level()))
    assert dspark.LLM(smol_gguf, tokenizer=smol_folder, drafter=None).chat("Hi", greedy(2))[0].text
