"""What the operator of a server chooses, and the limits that are fixed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_QUEUE = 256
MAX_BODY_BYTES = 4 << 20
MAX_CHOICES = 128
"""The most answers that one request may ask for: `n` times its prompts."""
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_TOP_LOGPROBS = 20
MAX_PATTERN_LENGTH = 16 << 10
"""The characters in a regular expression or a grammar. llguidance can take quadratic time in these."""
CLIENT_TIMEOUT_SECONDS = 60
"""A client has this long to send its body, and may stop reading its answer for this long."""


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """The fields are the options of `dspark serve` that have the same names."""

    served_model_name: str
    api_key: str | None = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()
    max_queue: int = MAX_QUEUE
    max_body_bytes: int = MAX_BODY_BYTES
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
