"""A model in memory, as every job and every way of generating sees it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dspark import _core
from dspark._support.checks import INT_MAX, integer
from dspark._support.targets import Target
from dspark._text.tokenizer import Tokenizer
from dspark.errors import InvalidArgument, Unsupported


@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """A target's weights on a device, with its tokenizer and what its files say about generating."""

    target: "_core.NativeModel | Target"
    name: str
    runtime: str
    device: str
    dtype: str
    backend: _core.Device
    """The drafter and the verifier run here. It is the CPU if dspark has no kernels for the model's device."""
    tokenizer: Tokenizer | None
    end_tokens: list[int]
    quantization: str | None = None
    """This is the type that quantised weights are known by, such as "q4_k_m"."""
    native_config: dict[str, Any] | None = None
    """This is a native target's `config.json`, or what its GGUF file says under the same keys."""
    other_names: Sequence[str] = ()
    """Its files give these names, for itself or for the models that it was made from."""
    generation_config: dict[str, Any] = field(default_factory=dict)

    @property
    def real_tokens(self) -> int | None:
        """The tokenizer's size, if there is one. The target's vocabulary may be padded beyond it."""
        return len(self.tokenizer.pieces) if self.tokenizer else None

    @property
    def no_drafts_reason(self) -> str | None:
        """Why the target can only decode plainly, or None if it can verify drafts."""
        return getattr(self.target, "no_drafts_reason", None)

    def require_drafts(self, remedy: str) -> None:
        """Fails, with that advice, if the target can only decode plainly."""
        if self.no_drafts_reason:
            raise Unsupported(f"{self.name} cannot use a drafter, since {self.no_drafts_reason}; {remedy}")

    def describe_precision(self) -> str:
        """Returns the types that the model runs in, for a message."""
        return f"{self.quantization} weights, {self.dtype} cache" if self.quantization else self.dtype

    def require_tokenizer(self) -> Tokenizer:
        """Returns the tokenizer, or tells the user how to supply one."""
        if self.tokenizer is None:
            raise InvalidArgument("this model came without a tokenizer.json; pass tokenizer=, or give token ids")
        return self.tokenizer

    def tables(self) -> _core.Tables:
        """Returns the target's embedding and head, which a drafter may borrow."""
        return self.target.tables(self.backend)

    def check_drafter(self, folder: Path) -> None:
        """Fails unless the shapes and the vocabulary of the drafter in `folder` fit this model."""
        check = _core.Chain.check_eagle if _core.Chain.is_eagle(folder) else _core.Network.check
        check(folder, self.target, self.real_tokens)


def end_tokens(listed: int | Sequence[int] | None, text: Tokenizer | None) -> list[int]:
    """Returns the end tokens that a config lists, together with the tokenizer's."""
    given = listed if isinstance(listed, list | tuple) else [] if listed is None else [listed]
    # Some configs say "none" with a negative id.
    ids = [integer("the model's eos_token_id", token, -INT_MAX) for token in given]
    return sorted(token for token in {*ids, *(text.end_tokens if text else [])} if token >= 0)
