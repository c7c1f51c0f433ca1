"""Small tokenizers, saved in each of the layouts that published models use."""

import io
import json

import sentencepiece
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

CORPUS = [
    "The tide is high at 12 and low at 1830, they're told.",
    "user assistant system tool: hello world\n\n  indented  text",
    "def add(a, b):\n    return a + b  # naïve café",
] * 20


def byte_level(*, first_token=None):
    """As Llama 3 and SmolLM2 store theirs. Its words are split unlike GPT-2's and Qwen's, so that a class shows."""
    raw = Tokenizer(models.BPE(ignore_merges=True))
    words = pre_tokenizers.Split(Regex(r" ?\p{L}+| ?\p{N}{1,3}|\s+|."), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    raw.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    raw.add_special_tokens(["<|endoftext|>", "<s>", "</s>"])
    raw.add_tokens([AddedToken("<think>", normalized=False), AddedToken("</think>", normalized=False)])
    if first_token:
        ids = [(first_token, raw.token_to_id(first_token))]
        raw.post_processor = processors.TemplateProcessing(single=f"{first_token} $A", special_tokens=ids)
    return raw


MARKED_WORD = "नमस्ते"


def with_marks():
    """A byte-level tokenizer that has one token for a word with combining marks."""
    raw = Tokenizer(models.BPE())
    raw.pre_tokenizer, raw.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    raw.train_from_iterator([MARKED_WORD], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return raw


def sentencepiece_model(**settings):
    """The bytes of a `tokenizer.model`, with Llama 2's settings unless others are given."""
    written = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=written,
        model_type="bpe",
        vocab_size=380,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **settings,
    )
    return written.getvalue()


def sentencepiece_new(scratch):
    """As Mistral 0.3 stores its own: a pre-tokenizer puts a space at the start of the text."""
    (scratch / "tokenizer.model").write_bytes(sentencepiece_model())
    converted = transformers.LlamaTokenizer.from_pretrained(scratch, add_bos_token=True)
    return Tokenizer.from_str(converted.backend_tokenizer.to_str())


def sentencepiece_old(scratch):
    """As Llama 2, TinyLlama and Phi-3 store theirs: a normalizer puts a space after every added token too."""
    definition = json.loads(sentencepiece_new(scratch).to_str())
    raw = Tokenizer.from_str(json.dumps(definition | {"pre_tokenizer": None}))
    raw.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return raw


def word_piece():
    raw = Tokenizer(models.WordPiece(unk_token="<unk>"))
    raw.normalizer, raw.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    raw.decoder = decoders.WordPiece(cleanup=False)
    trainer = trainers.WordPieceTrainer(special_tokens=["<unk>"], initial_alphabet=[*"<>/k"], show_progress=False)
    raw.train_from_iterator([*CORPUS, "unk"], trainer)
    return raw


def added(content, **options):
    """An entry of `added_tokens_decoder`."""
    flags = dict.fromkeys(("special", "normalized", "lstrip", "rstrip", "single_word"), False)
    return {"content": content, **flags, **options}


def listed(raw):
    """The `added_tokens_decoder` that transformers 4 wrote beside a `tokenizer.json`."""
    return {str(entry.pop("id")): entry for entry in json.loads(raw.to_str())["added_tokens"]}


def save(folder, raw, *, model_type=None, files=None, **config):
    """Writes `tokenizer.json`, unless `raw` is None, with `tokenizer_config.json` and any other JSON files."""
    folder.mkdir(exist_ok=True)
    if raw is not None:
        raw.save(str(folder / "tokenizer.json"))
    contents = {"tokenizer_config.json": config, **(files or {})}
    if model_type:
        contents["config.json"] = {"model_type": model_type}
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content), "utf-8")
    return folder
