"""How an answer came about, round by round."""

import codecs
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dspark._generation import html


@dataclass(frozen=True)
class Round:
    """What was drafted, verified and accepted in one round of one request.

    Attributes:
        drafts: The token ids that were drafted.
        confidence: For each draft, the confidence head's own estimate that it is accepted if those before it are.
        matched: For each draft, the length of the earlier text that copying matched.
        survival: For each draft, the chance that it and all before it are accepted, as the scheduler saw it.
        verified: How many of the drafts the target checked.
        accepted: How many of those it accepted.
        emitted: How many tokens the round added to the answer, the target's own included.
        position: Where the round's first token stands in the answer.
    """

    drafts: list[int]
    confidence: list[float]
    matched: list[int]
    survival: list[float]
    verified: int
    accepted: int
    emitted: int
    position: int = 0


class _Event(NamedTuple):
    """A token that was emitted or drafted. Only a draft has a round and a depth."""

    kind: str
    position: int
    round: Round | None = None
    depth: int = 0


@dataclass(frozen=True)
class Trace:
    """How an answer came about, round by round. Pass `trace=True` to `LLM.chat` or `LLM.generate` to get one.

    A notebook shows it as the answer's text, with each token coloured by where it came from.

    Attributes:
        rounds: The rounds that drafted. This list goes straight into `pandas.DataFrame`, as `records()` does.

    Example:
        >>> trace = llm.chat("Count to ten.", trace=True)[0].trace
        >>> print([each.accepted for each in trace.rounds])
    """

    rounds: list[Round]
    _token_ids: list[int] = field(repr=False)
    _pieces: Mapping[int, bytes] = field(repr=False)

    def records(self) -> list[dict[str, Any]]:
        """Returns a flat record for each token that was emitted or drafted, in order.

        Each has its "position", "token_id" and "text", and for a draft its "confidence", "survival" and "matched".
        Its "kind" is one of:

        - "accepted": a draft that was emitted.
        - "corrected": the target's token in place of a rejected draft.
        - "own": the target's token where no draft was verified.
        - "rejected": the draft that failed, or one that was verified after it.
        - "unverified": a draft that the scheduler left out.
        """
        decoder, records = codecs.getincrementaldecoder("utf-8")("replace"), []
        for kind, position, drafted, depth in self._events():
            token = drafted.drafts[depth] if drafted else self._token_ids[position]
            piece = self._pieces[token]
            records.append(
                {
                    "position": position,
                    "kind": kind,
                    "token_id": token,
                    "text": decoder.decode(piece) if kind in html.EMITTED else piece.decode(errors="replace"),
                    **{
                        name: getattr(drafted, name)[depth] if drafted else None
                        for name in ("confidence", "survival", "matched")
                    },
                }
            )
        return records

    def _events(self) -> Iterator[_Event]:
        position = 0
        for each in self.rounds:
            yield from (_Event("own", at) for at in range(position, each.position))
            for depth in range(len(each.drafts)):
                kind = "accepted" if depth < each.accepted else "rejected" if depth < each.verified else "unverified"
                # Drafts beyond the answer's end were never judged.
                if kind == "accepted" or each.emitted > each.accepted:
                    yield _Event(kind, each.position + depth, each, depth)
            if each.emitted > each.accepted:
                yield _Event("corrected" if each.accepted < each.verified else "own", each.position + each.accepted)
            position = each.position + each.emitted
        yield from (_Event("own", at) for at in range(position, len(self._token_ids)))

    def _repr_html_(self) -> str:
        return html.tokens(self.records())
