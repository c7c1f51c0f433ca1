"""Reads `tekken.json`, which is the only tokenizer in some of Mistral's folders, with mistral-common's result."""

import base64
from collections.abc import Mapping
from typing import Any

import tokenizers
from tokenizers import Regex, decoders, pre_tokenizers

from dspark._text.vocabulary import byte_level_name, checked_ids

CONFIG = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>", "add_bos_token": True}
"""What a `tokenizer_config.json` beside the file would say."""

_FIRST_SPECIAL_TOKENS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)
"""Older files list no special tokens, and mean these."""
_LONGEST_PIECE = 512
"""This keeps a damaged token from taking time in the square of its length."""


def pipeline(file: Mapping[str, Any]) -> tokenizers.Tokenizer:
    """The special tokens have the first ids. The others follow in the order in which merges make them."""
    config = file["config"]
    special_count, size = config["default_num_special_tokens"], config["default_vocab_size"]
    checked_ids({"the last special token": special_count - 1})
    listed = {each["rank"]: each["token_str"] for each in file.get("special_tokens") or ()}
    names = listed or dict(enumerate(_FIRST_SPECIAL_TOKENS))
    special = [names.get(index, f"<SPECIAL_{index}>") for index in range(special_count)]

    ordinary = [
        byte_level_name(base64.b64decode(each["token_bytes"])) for each in file["vocab"][: size - special_count]
    ]
    known = set(ordinary)
    merges = [
        (token[:cut], token[cut:])
        for token in ordinary
        for cut in range(1, min(len(token), _LONGEST_PIECE))
        if token[:cut] in known and token[cut:] in known
    ]
    ids = {token: index for index, token in enumerate([*special, *ordinary])}
    result = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, ignore_merges=True))
    words = pre_tokenizers.Split(Regex(config["pattern"]), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    result.pre_tokenizer, result.decoder = pre_tokenizers.Sequence([words, to_bytes]), decoders.ByteLevel()
    result.add_special_tokens(special)
    return result
