"""The tokens that a folder's configs list, which its `tokenizer.json` may lack or describe differently."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from dspark._support.files import optional_json
from dspark._text.vocabulary import checked_ids

_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class ListedTokens:
    numbered: Mapping[int, AddedToken]
    """The added tokens, by the ids that the files give them."""
    named: Mapping[str, AddedToken]
    """The special tokens that have a role, such as `eos_token`."""
    extra: list[AddedToken]
    """The special tokens that have none."""

    @classmethod
    def read(
        cls, folder: Path, config: Mapping[str, Any], stored: Tokenizer, defaults: Mapping[str, str]
    ) -> "ListedTokens":
        """Reads the added tokens.

        As in transformers, `added_tokens_decoder` in the config replaces the two older files.
        """
        is_old = "added_tokens_decoder" not in config
        old_map = optional_json(folder / "special_tokens_map.json") if is_old else {}
        if stored.padding is not None:
            defaults = {"pad_token": stored.padding["pad_token"], **defaults}
        named = _named_tokens({**defaults, **config, **old_map})
        extra = [_special(entry) for entry in _extra_tokens(config, old_map)]

        if is_old:
            special = {str(token) for token in (*named.values(), *map(_special, _extra_tokens(config, {})))}
            listed = checked_ids(optional_json(folder / "added_tokens.json"))
            numbered = {index: AddedToken(text, special=text in special) for text, index in listed.items()}
            numbered |= stored.get_added_tokens_decoder()
        else:
            numbered = {int(index): _token(entry) for index, entry in config["added_tokens_decoder"].items()}
            checked_ids({str(token): index for index, token in numbered.items()})
        return cls(numbered, named, extra)

    @property
    def special(self) -> list[AddedToken]:
        return [*self.named.values(), *self.extra]

    def add_to(self, pipeline: Tokenizer) -> None:
        """Adds the tokens, or updates their options. The order matters, since a new token gets the next free id."""
        new = [token for _, token in sorted(self.numbered.items())]
        known = {str(token) for token in (*pipeline.get_added_tokens_decoder().values(), *new)}
        new += [token for token in self.special if str(token) not in known]
        named = set(map(str, self.named.values()))
        for token in new:
            if str(token) in named:
                token.special = True
        pipeline.add_tokens(new)


def _named_tokens(config: Mapping[str, Any]) -> dict[str, AddedToken]:
    """Returns the standard ones first, and then those of the model's own, such as `image_token`."""
    entries = dict.fromkeys(_STANDARD_NAMES) | {key: entry for key, entry in config.items() if key.endswith("_token")}
    for group in ("model_specific_special_tokens", "extra_special_tokens"):
        if isinstance(config.get(group), dict):
            entries |= config[group]
    return {key: _special(entry) for key, entry in entries.items() if isinstance(entry, str | dict)}


def _extra_tokens(config: Mapping[str, Any], old_map: Mapping[str, Any]) -> list[Any]:
    """Returns the first list found under `extra_special_tokens` or its older name, `additional_special_tokens`."""
    lists = [
        config.get("extra_special_tokens") or None,
        config.get("additional_special_tokens"),
        old_map.get("additional_special_tokens"),
    ]
    first = next((each for each in lists if isinstance(each, list)), [])
    more = old_map.get("extra_special_tokens")
    return first + more if isinstance(more, list) else first


def _special(entry: str | Mapping[str, Any]) -> AddedToken:
    return _token({"content": entry, "special": True} if isinstance(entry, str) else {"special": True, **entry})


def _token(entry: Mapping[str, Any]) -> AddedToken:
    return AddedToken(entry["content"], **{option: entry[option] for option in _OPTIONS if option in entry})
