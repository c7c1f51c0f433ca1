"""How an answer came about, round by round."""

import codecs
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from dspark._generation import html


@dataclass(frozen=True)
class Round:
    """One drafted round. `confidence` is the head's own; `survival` is what the scheduler saw."""

    drafts: list[int]
    confidence: list[float]
    matched: list[int]
    """For each draft, the length of the earlier text that copying matched."""
    survival: list[float]
    verified: int
    accepted: int
    emitted: int
    position: int = 0
    """Where its first token stands in the answer."""


@dataclass(frozen=True)
class Trace:
    """An answer's drafted `rounds`. Both they and `records()` go straight into `pandas.DataFrame`."""

    rounds: list[Round]
    _token_ids: list[int] = field(repr=False)
    _pieces: Mapping[int, bytes] = field(repr=False)

    def records(self) -> list[dict[str, Any]]:
        """One for each token that was emitted or drafted, in order. Its `kind` is one of:

        - "accepted": a draft that was emitted.
        - "corrected": the target's token in place of a rejected draft.
        - "own": the target's token where no draft was verified.
        - "rejected": the draft that failed, or one that was verified after it.
        - "unverified": a draft that the scheduler left out.
        """
        decoder, records = codecs.getincrementaldecoder("utf-8")("replace"), []
        for kind, position, drafted, slot in self._events():
            token = drafted.drafts[slot] if drafted else self._token_ids[position]
            piece = self._pieces[token]
            records.append(
                {
                    "position": position,
                    "kind": kind,
                    "token_id": token,
                    "text": decoder.decode(piece) if kind in html.EMITTED else piece.decode(errors="replace"),
                    **{
                        name: getattr(drafted, name)[slot] if drafted else None
                        for name in ("confidence", "survival", "matched")
                    },
                }
            )
        return records

    def _events(self) -> Iterator[tuple[str, int, Round | None, int]]:
        """(kind, position, round, slot). Only a draft has a round."""
        position = 0
        for each in self.rounds:
            yield from (("own", at, None, 0) for at in range(position, each.position))
            for slot in range(len(each.drafts)):
                kind = "accepted" if slot < each.accepted else "rejected" if slot < each.verified else "unverified"
                # Drafts beyond the answer's end were never judged.
                if kind == "accepted" or each.emitted > each.accepted:
                    yield kind, each.position + slot, each, slot
            if each.emitted > each.accepted:
                yield "corrected" if each.accepted < each.verified else "own", each.position + each.accepted, None, 0
            position = each.position + each.emitted
        yield from (("own", at, None, 0) for at in range(position, len(self._token_ids)))

    def _repr_html_(self) -> str:
        return html.tokens(self.records())
