"""What `dspark doctor` looks at."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "note", "problem"]
    topic: str
    text: str
