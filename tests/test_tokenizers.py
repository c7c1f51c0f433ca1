"""Token ids and text, against transformers' AutoTokenizer, for the layouts that published models use."""

import base64
import json
import subprocess
import sys

import numpy as np
import pytest
import tokenizer_layouts as layouts
import torch
import transformers
from tokenizer_layouts import added, listed, save
from tokenizers import AddedToken, Regex, models, normalizers
from tokenizers import Tokenizer as Raw

import dspark
from dspark._support import extras
from dspark._text import length, tokenizer_classes
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument

TEXTS = [
    "The tide is high at 12 and low at 1830 , they're told .",
    " hello  world\n\n1. indented\t  2 ",
    "naïve cafe\u0301 😀 日本語",
    "<s>user hello</s>\n<s> assistant</s> hello <|endoftext|>world<unk><bos><eos> <pad>",
    "a <call> b<call>c <end>  d<think> <extra> tide <image> hello",
    "",
]
TEMPLATE = "{{ bos_token }}{% for m in messages %}<think>{{ m.role }}\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
NAMED = {"bos_token": "<s>", "eos_token": "</s>"}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return {
        "byte-level": layouts.byte_level(),
        "byte-level with BOS": layouts.byte_level(first_token="<s>"),
        "old SentencePiece": layouts.sentencepiece_old(tmp_path_factory.mktemp("old")),
        "new SentencePiece": layouts.sentencepiece_new(tmp_path_factory.mktemp("new")),
        "WordPiece": layouts.word_piece(),
    }


def check(folder, **options):
    """Compares both directions, for a tokenizer that is read from the folder and for one that is adopted."""
    reference = transformers.AutoTokenizer.from_pretrained(folder, **options)
    for ours in (Tokenizer.read(folder, **options), Tokenizer.wrap(reference)):
        assert ours.end_tokens == ([reference.eos_token_id] if reference.eos_token else [])
        for text in TEXTS:
            ids = reference.encode(text)
            assert ours.encode(text) == ids, text
            assert ours.encode(text, add_special_tokens=False) == reference.encode(text, add_special_tokens=False)
            for skip in (False, True):
                assert ours.decode(ids, skip_special_tokens=skip) == reference.decode(ids, skip_special_tokens=skip)
                assert written(ours, ids, skip) == continuation(reference, ids, skip), text
        chat = [{"role": "user", "content": text} for text in TEXTS]
        expected = reference.apply_chat_template(chat, chat_template=TEMPLATE, sanitize_control_tokens=True)
        assert ours.encode_chat(chat, None, {"chat_template": TEMPLATE}) == expected["input_ids"]
    return reference


def written(tokenizer, ids, skip_special):
    """The text as the engine writes it."""
    shown = (index for index in ids if not (skip_special and index in tokenizer.special_tokens))
    return b"".join(tokenizer.pieces[index] for index in shown).decode(errors="replace")


def continuation(reference, ids, skip_special):
    """What the tokens add to the text of a prompt, by transformers."""
    prompt = reference.encode("hello", add_special_tokens=False)
    options = {"skip_special_tokens": skip_special, "clean_up_tokenization_spaces": False}
    return reference.decode(prompt + ids, **options).removeprefix(reference.decode(prompt, **options))


# fmt: off
MODELS = {
    "Llama 2": ("old SentencePiece", "llama", "LlamaTokenizer", {"legacy": False, "add_bos_token": True}),
    "Llama 2, with no legacy key": ("old SentencePiece", "llama", "LlamaTokenizerFast", {}),
    "Llama 1": ("old SentencePiece", "llama", "LlamaTokenizer", {"legacy": True}),
    "Llama with no prefix": ("new SentencePiece", "llama", "LlamaTokenizer", {"add_prefix_space": False}),
    "Llama with other ends": ("new SentencePiece", "llama", "LlamaTokenizer", {"add_bos_token": False, "add_eos_token": True}),  # noqa: E501
    "Llama 3": ("byte-level with BOS", "llama", "PreTrainedTokenizerFast", {"clean_up_tokenization_spaces": True}),
    "DeepSeek's Llama": ("byte-level with BOS", "llama", "LlamaTokenizerFast", {"legacy": True}),
    "DeepSeek's Qwen": ("byte-level with BOS", "qwen2", "LlamaTokenizerFast", {"unk_token": None}),
    "SmolLM2": ("byte-level", "llama", "GPT2Tokenizer", {}),
    "GPT-2 with a prefix": ("byte-level", "gpt2", "GPT2Tokenizer", {"add_prefix_space": True, "add_bos_token": True}),
    "Qwen 3": ("byte-level", "qwen3", "Qwen2Tokenizer", {"bos_token": None, "split_special_tokens": False}),
    "Qwen with split tokens": ("byte-level", "qwen2", "Qwen2Tokenizer", {"split_special_tokens": True}),
    "Mistral 0.1": ("old SentencePiece", "mistral", "LlamaTokenizer", {"legacy": True}),
    "Mistral 0.3": ("new SentencePiece", "mistral", "LlamaTokenizer", {"legacy": False}),
    "Phi-3": ("old SentencePiece", "phi3", "LlamaTokenizer", {"legacy": False}),
    "Gemma": ("old SentencePiece", "gemma3_text", "GemmaTokenizer", {}),
    "Gemma 4": ("old SentencePiece", "gemma4", "GemmaTokenizer", {"extra_special_tokens": ["<extra>"], "boi_token": "<image>"}),  # noqa: E501
    "Qwen 3.5": ("byte-level", "qwen3_5", "Qwen2Tokenizer", {"bos_token": None, "extra_special_tokens": {"image_token": "<image>"}}),  # noqa: E501
    "LFM2": ("byte-level with BOS", "lfm2", "PreTrainedTokenizerFast", {}),
    "Ministral 3": ("byte-level with BOS", "mistral3", "LlamaTokenizerFast", {"legacy": True}),
    "a tokenizer alone": ("old SentencePiece", None, "LlamaTokenizer", {}),
    "spaces cleaned up": ("WordPiece", "llama", "TokenizersBackend", {"clean_up_tokenization_spaces": True}),
    "GPT-NeoX, which transformers reads": ("byte-level", "gpt_neox", "GPTNeoXTokenizer", {}),
    "Granite, which transformers reads": ("byte-level", "granite", "GPT2Tokenizer", {}),
}
# fmt: on


@pytest.mark.parametrize("lists_tokens", [True, False])
@pytest.mark.parametrize("model", MODELS)
def test_each_model_family_gives_the_ids_and_text_of_transformers(stored, tmp_path, model, lists_tokens):
    layout, model_type, name, config = MODELS[model]
    if lists_tokens:
        config = config | {"added_tokens_decoder": listed(stored[layout])}
    check(save(tmp_path, stored[layout], model_type=model_type, tokenizer_class=name, **NAMED | config))


@pytest.mark.parametrize("model_type", [*tokenizer_classes.DEFAULT_FOR_MODEL, *tokenizer_classes.FIXED_FOR_MODEL])
def test_the_class_is_the_one_that_transformers_chooses(stored, tmp_path, model_type):
    for name in (None, "PreTrainedTokenizerFast", "LlamaTokenizer", "GPT2Tokenizer", "Qwen2Tokenizer"):
        is_sentencepiece = name == "LlamaTokenizer" or (name is None and "gemma" in model_type)
        raw = stored["old SentencePiece" if is_sentencepiece else "byte-level"]
        save(tmp_path, raw, model_type=model_type, **{"tokenizer_class": name} if name else {})
        ours, reference = Tokenizer.read(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert [ours.encode(text) for text in TEXTS] == [reference.encode(text) for text in TEXTS], name


def listings(raw):
    """The ways in which files list tokens that `tokenizer.json` lacks, or describes differently."""
    size, known = raw.get_vocab_size(), listed(raw)
    new = {str(size): added("<call>"), str(size + 1): added("<end>", special=True, lstrip=True, rstrip=True)}
    typed = {"__type": "AddedToken", **added("<end>", rstrip=True)}
    old_map = {"eos_token": {"content": "<end>", "lstrip": True}, "additional_special_tokens": ["<extra>"]}
    return {
        "added_tokens_decoder": {"added_tokens_decoder": known | new, "eos_token": "<end>"},
        "a gap in the ids": {"added_tokens_decoder": known | {str(size + 5): added("<call>", normalized=True)}},
        "other options": {"added_tokens_decoder": {key: each | {"rstrip": True} for key, each in known.items()}},
        "a plain token as EOS": {"added_tokens_decoder": known | new, "eos_token": "<call>"},
        "a stored token as EOS": {"eos_token": "<think>"},
        "a word as EOS": {"eos_token": "tide"},
        "a typed EOS": {"eos_token": typed},
        "additional_special_tokens": {"additional_special_tokens": ["<extra>", "<call>"], "extra_special_tokens": {}},
        "extra_special_tokens": {"extra_special_tokens": ["<extra>"], "pad_token": "<pad>"},
        "named extra tokens": {"extra_special_tokens": {"image_token": "<image>"}, "call_token": "<call>"},
        "added_tokens.json": {
            "eos_token": "<end>",
            "files": {"added_tokens.json": {"<end>": size + 1, "<call>": size}},
        },
        "special_tokens_map.json": {"eos_token": "</s>", "files": {"special_tokens_map.json": old_map}},
        "a stale map": {"added_tokens_decoder": known, "files": {"special_tokens_map.json": old_map}},
    }


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        ("byte-level", "PreTrainedTokenizerFast"),
        ("byte-level", "Qwen2Tokenizer"),
        ("byte-level", "Qwen3_5Tokenizer"),
        ("old SentencePiece", "PreTrainedTokenizerFast"),
        ("old SentencePiece", "LlamaTokenizer"),
    ],
)
@pytest.mark.parametrize("listing", listings(Raw(models.BPE())))
def test_tokens_that_only_the_configs_list(stored, tmp_path, layout, name, listing):
    check(save(tmp_path, stored[layout], tokenizer_class=name, **listings(stored[layout])[listing]))


def test_legacy_llama_2_has_no_space_after_the_end_token(stored, tmp_path):
    raw = stored["old SentencePiece"]
    ours = Tokenizer.read(save(tmp_path, raw, model_type="llama", tokenizer_class="LlamaTokenizer", legacy=False))
    assert raw.decode(raw.encode("a</s>b").ids, skip_special_tokens=False) == "<s> a</s> b"
    assert ours.decode(ours.encode("a</s>b")) == "<s> a</s>b"


def test_qwen_3_5_keeps_combining_marks_in_their_words(tmp_path):
    raw, text = layouts.with_marks(), layouts.MARKED_WORD
    old, new = (
        Tokenizer.read(save(tmp_path, raw, model_type=model_type, tokenizer_class="Qwen2Tokenizer")).encode(text)
        for model_type in ("qwen3", "qwen3_5")
    )
    assert new == transformers.AutoTokenizer.from_pretrained(tmp_path).encode(text) and len(new) == 1 < len(old)


def test_added_tokens_for_html_are_text_to_a_grammar():
    raw = layouts.byte_level()
    raw.add_tokens(["<table>", "</b>", "<tool_call>"])
    assert Tokenizer.wrap(raw).tags.keys() == {"<|endoftext|>", "<s>", "</s>", "<think>", "</think>", "<tool_call>"}


def test_smollm2(smol_folder):
    check(smol_folder)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [("gpt2", {}), ("qwen3", {"additional_special_tokens": ["<call>"]}), ("opt", {"add_bos_token": True})],
)
def test_a_folder_with_only_a_vocabulary_and_merges(stored, tmp_path, model_type, config):
    stored["byte-level"].model.save(str(tmp_path))
    check(save(tmp_path, None, model_type=model_type, **config))
    check(save(tmp_path, None, model_type=model_type, add_bos_token=True, add_eos_token=True, **NAMED))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_folder_with_only_a_sentencepiece_model(tmp_path, monkeypatch, model_type):
    (tmp_path / "tokenizer.model").write_bytes(layouts.sentencepiece_model())
    check(save(tmp_path, None, model_type=model_type, tokenizer_class="LlamaTokenizer", add_bos_token=True))
    monkeypatch.setattr(extras, "has", lambda *packages: False)
    with pytest.raises(dspark.Error, match=r"has no tokenizer\.json.*sentencepiece extra"):
        Tokenizer.read(tmp_path)


def test_a_folder_with_only_mistrals_tekken_file(tmp_path, monkeypatch):
    pieces = [*(bytes([byte]) for byte in range(256)), b"ti", b"de", b"tide"]
    special = ["<unk>", "<s>", "</s>", "<pad>", "[INST]"]
    tekken = {
        "config": {
            "pattern": r"\p{L}+|.",
            "default_vocab_size": len(pieces) + len(special),
            "default_num_special_tokens": len(special),
            "version": "v7",
        },
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(each).decode()} for rank, each in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": each, "is_control": True} for rank, each in enumerate(special)],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mistral3"}))
    monkeypatch.setattr(extras, "has", lambda *packages: False)
    ours = Tokenizer.read(tmp_path)
    assert ours.encode("[INST]tide tides") == [1, 4, 263, 5 + ord(" "), 263, 5 + ord("s")] and ours.end_tokens == [2]
    assert ours.decode(ours.encode("[INST]é\n"), skip_special_tokens=True) == "é\n"
    (tmp_path / "tekken.json").write_text(json.dumps(tekken | {"special_tokens": None}))
    assert Tokenizer.read(tmp_path).encode("[INST]") == [1, 3]


def test_a_tokenizer_that_is_written_in_python(tmp_path):
    named = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
    special = {key: AddedToken(text, special=True) for key, text in named.items()}
    transformers.ByT5Tokenizer(extra_ids=0, **special).save_pretrained(tmp_path)
    check(tmp_path)


def test_a_tokenizers_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = save(
        tmp_path / "own", None, tokenizer_class="Shouting", auto_map={"AutoTokenizer": ["loud.Shouting", None]}
    )
    (folder / "loud.py").write_text(
        "import transformers\n"
        "class Shouting(transformers.ByT5Tokenizer):\n"
        "    def _tokenize(self, text):\n"
        "        return super()._tokenize(text.upper())\n"
    )
    with pytest.raises(InvalidArgument, match="set trust_remote_code"):
        Tokenizer.read(folder)
    ours = Tokenizer.read(folder, trust_remote_code=True)
    assert ours.decode(ours.encode("tide"), skip_special_tokens=True) == "TIDE"


def test_the_common_models_load_without_transformers(stored, smol_folder, tmp_path):
    folders, newer = [smol_folder], ("Gemma 4", "Qwen 3.5", "LFM2", "Ministral 3")
    for model in ("Llama 2", "Llama 3", "DeepSeek's Qwen", "Qwen 3", "Mistral 0.3", "Phi-3", "Gemma", *newer):
        layout, model_type, name, config = MODELS[model]
        folders.append(save(tmp_path / model, stored[layout], model_type=model_type, tokenizer_class=name, **config))
    program = (
        "import pathlib, sys; from dspark._text.tokenizer import Tokenizer\n"
        "assert all(Tokenizer.read(pathlib.Path(folder)).pieces for folder in sys.argv[1:])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, *map(str, folders)], check=True)


def test_a_folder_with_no_vocabulary_has_no_tokenizer(tmp_path):
    assert Tokenizer.read(tmp_path) is None
    assert Tokenizer.read(save(tmp_path, None, tokenizer_class="LlamaTokenizer")) is None
    assert Tokenizer.read(save(tmp_path, None, model_type="gpt_neox", tokenizer_class="GPTNeoXTokenizer")) is None


@pytest.mark.parametrize(
    "damage",
    [
        {"files": {"tokenizer.json": {}}},
        {"added_tokens_decoder": {"x": 1}},
        {"files": {"added_tokens.json": {"<call>": "one"}}},
        {"chat_template": 7},
        {"chat_template": [{"template": "no name"}]},
    ],
)
def test_damaged_files_get_one_error(stored, tmp_path, damage):
    with pytest.raises(InvalidArgument, match="tokenizer"):
        Tokenizer.read(save(tmp_path, stored["byte-level"], **damage))


def test_a_token_id_of_fifty_million_is_refused(stored, tmp_path):
    definition = json.loads(stored["byte-level"].to_str())
    definition["model"]["vocab"]["far"] = 50_000_000
    for folder in (
        save(tmp_path / "stored", None, files={"tokenizer.json": definition}),
        save(tmp_path / "other", None, model_type="granite", files={"tokenizer.json": definition}),
        save(tmp_path / "listed", stored["byte-level"], added_tokens_decoder={"50000000": added("<far>")}),
    ):
        with pytest.raises(InvalidArgument, match="token id 50000000, and the limit is 4194304"):
            Tokenizer.read(folder)
    with pytest.raises(InvalidArgument, match="the limit is 4194304"):
        Tokenizer.wrap(Raw.from_str(json.dumps(definition)))


def test_decode_takes_lists_arrays_and_tensors(stored):
    tokenizer = Tokenizer.wrap(stored["byte-level"])
    ids = tokenizer.encode("The tide</s>")
    for given in (ids, tuple(ids), iter(ids), np.array(ids), torch.tensor(ids), list(np.array(ids)), [*ids, 9999]):
        assert tokenizer.decode(given) == "The tide</s>"
    assert tokenizer.decode(ids[-1]) == tokenizer.decode(torch.tensor(ids[-1])) == "</s>"
    assert Tokenizer.wrap(tokenizer).decode([]) == ""
    for wrong in ("tide", None, [1.5], [-100], [True], [2**40], torch.tensor([ids]), {"input_ids": ids}):
        with pytest.raises(InvalidArgument, match="one sequence of token ids"):
            tokenizer.decode(wrong)
    for wrong in (None, b"tide", ["tide"], "\ud800"):
        with pytest.raises(InvalidArgument, match=r"one string|not valid Unicode"):
            tokenizer.encode(wrong)


@pytest.fixture
def counted(stored, monkeypatch):
    """A tokenizer, and a list of the lengths of the texts that it has tokenized."""
    tokenizer, lengths = Tokenizer.wrap(stored["byte-level"]), []
    encode = tokenizer._vocabulary.encode
    monkeypatch.setattr(tokenizer._vocabulary, "encode", lambda text, *a: lengths.append(len(text)) or encode(text, *a))
    return tokenizer, lengths


@pytest.mark.parametrize("unit", ["a", " ", "hello ", "日", "</s>"])
def test_what_cannot_fit_is_refused_before_it_is_tokenized(counted, unit):
    tokenizer, lengths = counted
    text = unit * (1_000_000 // len(unit))
    for encode in (
        lambda: tokenizer.encode(text, max_context=2048),
        lambda: tokenizer.encode_prompt(text, max_context=2048),
        lambda: tokenizer.encode_chat(f"a{text}", None, {"chat_template": TEMPLATE}, max_context=2048),
    ):
        lengths.clear()
        with pytest.raises(InvalidArgument, match="far more than 2048 tokens"):
            encode()
        assert sum(lengths) <= 2 * length.CHUNK


def test_a_long_conversation_is_refused_before_it_is_all_rendered(counted):
    tokenizer, _ = counted
    template = TEMPLATE + "{{ raise_exception('the end was reached') }}"
    chat = [{"role": "user", "content": "hello world " * 10}] * 2000
    with pytest.raises(InvalidArgument, match="far more than 2048 tokens"):
        tokenizer.encode_chat(chat, None, {"chat_template": template}, max_context=2048)
    with pytest.raises(InvalidArgument, match="100000 messages, and the limit is 65536"):
        tokenizer.encode_chat(chat * 50, None, {"chat_template": template})
    with pytest.raises(InvalidArgument, match="the limit is 16777216"):
        tokenizer.encode_chat([{"role": "user", "content": "a" * 2**20}] * 17, None, {"chat_template": template})


def test_a_long_text_that_fits_is_never_refused(stored):
    deleting, stripping = (Raw.from_str(stored["byte-level"].to_str()) for _ in range(2))
    deleting.normalizer = normalizers.Replace(Regex("~+"), "")
    stripping.add_tokens([AddedToken("<end>", lstrip=True, rstrip=True)])
    fusing = Raw(models.BPE({"<unk>": 0, "a": 1}, [], unk_token="<unk>", fuse_unk=True))
    size = 5 * length.CHUNK
    for raw, text in (
        (deleting, f"a{'~' * size}b"),
        (stripping, f"a{' ' * size}<end>{' ' * size}b"),
        (fusing, f"a{'日' * size}a"),
        (stored["WordPiece"], f"{'x' * size} a"),
    ):
        ours, expected = Tokenizer.wrap(raw), raw.encode(text).ids
        assert len(expected) < 4
        assert ours.encode(text, max_context=4) == expected
        assert ours.encode_chat(text, None, {"chat_template": "{{ messages[0].content }}"}, max_context=4) == expected


def test_what_a_template_leaves_out_does_not_count(counted):
    tokenizer, _ = counted
    chat = [{"role": "assistant", "content": "a", "reasoning": "b" * 10**6}, {"role": "user", "content": "c"}]
    assert len(tokenizer.encode_chat(chat, None, {"chat_template": TEMPLATE}, max_context=16)) < 16
