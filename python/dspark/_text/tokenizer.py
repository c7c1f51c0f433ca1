"""The tokenizer that `LLM` uses and shows: text and conversations to token ids, and back."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, SupportsIndex

from dspark._text import gguf_tokenizer, tokenizer_files
from dspark._text.chat import Chat, ChatTemplate, ChatWithTools, TemplateOptions
from dspark._text.control_tokens import ControlTokens, without_marks
from dspark._text.length import check_characters, check_length
from dspark._text.messages import Conversation
from dspark._text.vocabulary import encode_within
from dspark.errors import InvalidArgument

_HTML_ELEMENTS = (
    "a|b|bbox|blockquote|body|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|s|span|strong|sub|sup|table"
    "|tbody|td|tfoot|th|thead|tr|u|ul"
)
"""Gemma 3 has an added token for each of these, which it writes as ordinary text."""
_TAG = re.compile(f"<(?!/?(?:{_HTML_ELEMENTS})>).+>")
_REMEMBERED_TEMPLATES = 8
"""Callers can bring any number of templates, so the control tokens of only the latest few are kept."""


class Tokenizer:
    """A model's tokenizer, which gives the ids and the text that transformers' `AutoTokenizer` gives.

    >>> ids = llm.tokenizer.encode("Why is ice cold?")
    >>> llm.tokenizer.decode(ids, skip_special_tokens=True)
    'Why is ice cold?'
    """

    def __init__(self, definition: tokenizer_files.Definition) -> None:
        self._definition, self._vocabulary = definition, definition.vocabulary
        self._control_tokens: dict[str, ControlTokens] = {}
        self.template = ChatTemplate(definition.templates, definition.named_tokens) if definition.templates else None
        end = self._vocabulary.ids.get(name) if (name := definition.named_tokens.get("eos_token")) else None
        self.end_tokens: list[int] = [] if end is None else [end]

    @classmethod
    def read(cls, folder: Path, *, trust_remote_code: bool = False) -> "Tokenizer | None":
        """Reads a folder's tokenizer, or returns None if it has none."""
        definition = tokenizer_files.read(folder, trust_remote_code=trust_remote_code)
        return None if definition is None else cls(definition)

    @classmethod
    def of_gguf(cls, metadata: Mapping[str, Any], file: Path) -> "Tokenizer | None":
        """Builds the tokenizer that a GGUF file's metadata describes, or returns None if it describes none."""
        definition = gguf_tokenizer.read(metadata, str(file))
        return None if definition is None else cls(definition)

    @classmethod
    def wrap(cls, tokenizer: Any) -> "Tokenizer":
        """Adopts a transformers or `tokenizers` tokenizer, or another model's `llm.tokenizer`."""
        return tokenizer if isinstance(tokenizer, cls) else cls(tokenizer_files.copy_of(tokenizer))

    def encode(self, text: str, *, add_special_tokens: bool = True, max_context: int | None = None) -> list[int]:
        """Returns the token ids of a text, as `LLM.generate` gives it to the model.

        A control token in the text, such as `<|im_end|>`, becomes that token.

        Args:
            text: One string.
            add_special_tokens: Whether to add what the model expects around a text, such as Llama's `<s>`.
            max_context: Refuse early, without tokenizing all of it, a text that has far more tokens than this.
        """
        if not isinstance(text, str):
            raise InvalidArgument(f"encode takes one string, got {text!r:.100}")
        self._check(text, max_context)
        return self._vocabulary.encode(text, bool(add_special_tokens))

    def decode(self, ids: SupportsIndex | Iterable[SupportsIndex], skip_special_tokens: bool = False) -> str:
        """Returns the text of some token ids.

        Args:
            ids: One id, or a list, an array or a tensor of them with one dimension. An id that the tokenizer lacks,
                as in the padding of a model's vocabulary, has no text.
            skip_special_tokens: Whether to leave out tokens such as `<s>` and `<|im_end|>`.
        """
        given: Any = ids.tolist() if hasattr(ids, "tolist") else ids
        is_listed = isinstance(given, Iterable) and not isinstance(given, str | bytes | Mapping)
        listed = list(given) if is_listed else [given]
        for each in listed:
            if not isinstance(each, Integral) or isinstance(each, bool) or not 0 <= int(each) < 1 << 32:
                raise InvalidArgument(
                    f"decode takes one sequence of token ids, which are integers from 0 up; got {each!r:.100}"
                )
        return self._vocabulary.decode(list(map(int, listed)), bool(skip_special_tokens))

    def encode_chat(
        self,
        conversation: Conversation,
        tools: Any = None,
        options: Mapping[str, Any] | None = None,
        *,
        max_context: int | None = None,
    ) -> list[int]:
        """Returns the token ids of a conversation, as `LLM.chat` gives it to the model.

        Args:
            conversation: A list of messages, or a string that stands for one user message.
            tools: The JSON schemas of the functions that the model may call.
            options: The `chat_template_kwargs` of `LLM.chat`.
            max_context: As for `encode`.
        """
        return self.encode_checked(Chat(self.chat_templates, conversation, tools, options), max_context)

    def encode_checked(self, chat: Chat, max_context: int | None) -> list[int]:
        """@private Returns the token ids of a conversation that has been checked."""

        def check_start(start: str) -> None:
            check_characters(len(start))
            # The token that comes next may take in the space at the end.
            self._check(without_marks(start).rstrip(), max_context)

        if chat.options.sanitize_control_tokens is False:
            return self.encode(chat.render(None, check_start), add_special_tokens=False, max_context=max_context)
        control_tokens = self._control_tokens_of(chat.template.text)
        text = chat.render(control_tokens, check_start)
        self._check(without_marks(text), max_context)
        return control_tokens.encode(text, max_context)

    def encode_prompt(
        self,
        prompt: Conversation | ChatWithTools,
        options: Mapping[str, Any] | None = None,
        *,
        max_context: int | None = None,
    ) -> list[int]:
        """Returns the token ids of a prompt as `encode_chat` does, or of a plain string if there is no chat template.

        Args:
            prompt: A list of messages, or a string.
            options: The `chat_template_kwargs` of `LLM.chat`.
            max_context: As for `encode`.
        """
        if isinstance(prompt, ChatWithTools):
            return self.encode_chat(prompt.messages, prompt.tools, options, max_context=max_context)
        if isinstance(prompt, str) and self.template is None:
            chosen, _ = TemplateOptions.split(options)
            if not (chosen.chat_template or chosen.tools or chosen.documents or chosen.continue_final_message):
                return self.encode(prompt, max_context=max_context)
        return self.encode_chat(prompt, None, options, max_context=max_context)

    def encode_within(self, text: str) -> list[int]:
        """@private Returns the ordinary tokens that spell a piece from the middle of a text."""
        return encode_within(self._vocabulary, text, as_text=True)

    @property
    def chat_templates(self) -> ChatTemplate:
        """@private The model's chat templates, of which there may be none."""
        return self.template or ChatTemplate({}, self._definition.named_tokens)

    @cached_property
    def tags(self) -> dict[str, int]:
        """@private The ids of special tokens, and of added ones such as `<think>`. To a grammar they are no text."""
        added = self._vocabulary.added_tokens.items()
        return {token.content: index for index, token in added if token.special or _TAG.fullmatch(token.content)}

    @property
    def special_tokens(self) -> list[int]:
        """The ids that `skip_special_tokens` leaves out."""
        return [index for index, token in self._vocabulary.added_tokens.items() if token.special]

    @cached_property
    def pieces(self) -> list[bytes]:
        """The bytes that each token adds in the middle of a text. The engine writes its answers with these."""
        return self._vocabulary.pieces()

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses the settings of transformers' tokenizers, which would only seem to apply."""
        if not name.startswith("_") and name not in ("template", "end_tokens"):
            raise InvalidArgument(
                f"this tokenizer's {name} cannot be set; give LLM a tokenizer= of your own, "
                "or give a chat_template in chat_template_kwargs"
            )
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<dspark tokenizer of {len(self._vocabulary.ids)} tokens>"

    def _check(self, text: str, max_context: int | None) -> None:
        check_characters(len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgument(f"the prompt is not valid Unicode at character {error.start}; use UTF-8") from None
        check_length(text, self._vocabulary, max_context)

    def _control_tokens_of(self, template_text: str) -> ControlTokens:
        if (found := self._control_tokens.get(template_text)) is None:
            found = ControlTokens(self._vocabulary, template_text, self._definition.control_tokens)
            entries = [*self._control_tokens.items(), (template_text, found)]
            self._control_tokens = dict(entries[-_REMEMBERED_TEMPLATES:])
        return found


def share_in_common(tokenizer: Tokenizer, tokens: Sequence[str]) -> float:
    """Returns the share of another vocabulary's tokens, which are listed by id, that have the same id in this one."""
    ids = tokenizer._vocabulary.ids
    return sum(ids.get(str(token)) == index for index, token in enumerate(tokens)) / len(tokens)


def first_difference(one: Tokenizer, other: Tokenizer) -> int | None:
    """Returns the first id that stands for other text in the two tokenizers, or None if there is none.

    Added tokens may differ from each other, or be missing, since fine-tunes and converters rename and append them.
    """

    def is_ordinary(tokenizer: Tokenizer, token: int) -> bool:
        has_text = token < len(tokenizer.pieces) and bool(tokenizer.pieces[token])
        return has_text and token not in tokenizer._vocabulary.added_tokens

    pairs = enumerate(itertools.zip_longest(one.pieces, other.pieces))
    differing = (token for token, (ours, theirs) in pairs if ours != theirs)
    return next((token for token in differing if is_ordinary(one, token) or is_ordinary(other, token)), None)
