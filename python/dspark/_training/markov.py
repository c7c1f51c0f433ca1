"""The sequential head in PyTorch: as the stock tables, or in a form that learns from little data."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, pad, silu

from dspark._loading.drafters import DrafterSpec

_SATURATED = 20.0
"""Both the sigmoid and tanh of this are 1 in float32."""


@dataclass
class FrozenTables:
    """What the drafter takes from its target, and does not learn."""

    embedding: Tensor  # [V, d]
    head: Tensor  # [V', d]
    vocabulary: Tensor  # [V'], increasing token ids
    softcap: float | None = None

    def __post_init__(self) -> None:
        self.columns = torch.full((len(self.embedding),), -1, device=self.vocabulary.device)
        self.columns[self.vocabulary] = torch.arange(len(self.vocabulary), device=self.vocabulary.device)
        if self.softcap is None:
            # Subtracting the mean row shifts every logit alike, and leaves a better-conditioned matrix.
            self.head = self.head - self.head.mean(0)

    def logits(self, hidden: Tensor) -> Tensor:
        base = linear(hidden, self.head)
        return base if self.softcap is None else self.softcap * (base / self.softcap).tanh()


class Markov(nn.Module):
    """What the two forms share: the gate or the recurrence that turns a token's row into `z`."""

    def __init__(self, spec: DrafterSpec, frozen: FrozenTables) -> None:
        super().__init__()
        self.frozen, rank = frozen, spec.rank
        self.gate_proj = nn.Linear(spec.hidden + rank, rank) if spec.head == "gated" else None
        self.joint_proj = nn.Linear(2 * rank + spec.hidden, 3 * rank) if spec.head == "rnn" else None

    def embed(self, tokens: Tensor) -> Tensor:
        """Returns rows of `markov_w1`."""
        raise NotImplementedError

    def logits(self, hidden: Tensor, z: Tensor) -> Tensor:
        raise NotImplementedError

    def mix(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        """Returns `z` for the last rows of each block, one for each of `embedded`."""
        unused = hidden.shape[1] - embedded.shape[1]
        if self.gate_proj is not None:
            return embedded.mul(self.gate_proj(torch.cat([hidden[:, unused:], embedded], -1)).sigmoid())
        if self.joint_proj is None:
            return embedded
        rank = embedded.shape[-1]
        inputs = torch.cat([torch.cat([embedded[:, :unused], embedded], 1), hidden], -1)
        recurrent, direct = torch.split(self.joint_proj.weight, [rank, inputs.shape[-1]], 1)
        state, outputs = torch.zeros_like(embedded[:, 0]), []
        for projected in linear(inputs, direct, self.joint_proj.bias).unbind(1):
            keep, fresh, output = (projected + linear(state, recurrent)).chunk(3, -1)
            state = keep.sigmoid() * state + (1 - keep.sigmoid()) * fresh.tanh()
            outputs.append(output.tanh())
        return torch.stack(outputs[unused:], 1)

    def stored(self) -> dict[str, Tensor]:
        """Returns its tensors as a checkpoint holds them."""
        return dict(self.state_dict())

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        self.load_state_dict(stored)


class TableMarkov(Markov):
    def __init__(self, spec: DrafterSpec, frozen: FrozenTables) -> None:
        super().__init__(spec, frozen)
        self.markov_w1 = nn.Embedding(spec.vocab, spec.rank)
        self.markov_w2 = nn.Linear(spec.rank, spec.draft_vocab, bias=False)

    def embed(self, tokens: Tensor) -> Tensor:
        rows: Tensor = self.markov_w1(tokens)
        return rows

    def logits(self, hidden: Tensor, z: Tensor) -> Tensor:
        return self.frozen.logits(hidden).add(self.markov_w2(z))


class SharedMarkov(Markov):
    """A sequential head in which tokens share statistics.

    A token's row of `markov_w1` is a projection of its embedding, plus an MLP of it for the draft vocabulary.
    `markov_w2` is the target's head times a small matrix. A last, constant column carries a unigram bias.
    """

    earlier_rows: Tensor
    """What the MLP gave in the drafter that this run started from."""

    def __init__(self, spec: DrafterSpec, frozen: FrozenTables) -> None:
        super().__init__(spec, frozen)
        hidden, rank = spec.hidden, spec.rank
        self.embed_proj = nn.Linear(hidden, rank - 1)
        self.up_proj = nn.Linear(hidden, 4 * rank)
        self.down_proj = nn.Linear(4 * rank, rank - 1, bias=False)
        self.out_proj = nn.Linear(rank - 1, hidden, bias=False)
        self.unigram = nn.Parameter(torch.zeros(spec.draft_vocab))
        nn.init.zeros_(self.out_proj.weight)
        if self.joint_proj is not None:
            # It starts close to the vanilla head.
            self.joint_proj.weight.data[2 * rank :, rank : 2 * rank] += torch.eye(rank)
        embedded = frozen.embedding[frozen.vocabulary]
        self._mean = embedded.mean(0)
        self._scale = 1 / float((embedded - self._mean).std())
        self.register_buffer("earlier_rows", embedded.new_zeros(spec.draft_vocab, rank - 1))

    def embed(self, tokens: Tensor) -> Tensor:
        distinct, inverse = torch.unique(tokens, return_inverse=True)
        columns = self.frozen.columns[distinct]
        rows = self.embed_proj(self._standardized(distinct)) + self._own_rows(columns) * (columns[:, None] >= 0)
        return nn.functional.embedding(inverse, pad(rows, (0, 1), value=1.0))

    def logits(self, hidden: Tensor, z: Tensor) -> Tensor:
        return linear(hidden + self.out_proj(z[..., :-1]), self.frozen.head, self.unigram)

    def stored(self) -> dict[str, Tensor]:
        projection = self.embed_proj.weight * self._scale
        tensors = {name: tensor.clone() for name, tensor in self.state_dict().items() if _is_mixer(name)}
        for name, tensor in tensors.items():
            # The last of `z` is then 1.
            tensor[-1] = _SATURATED if name.endswith("bias") else 0
        return tensors | {
            "embed_proj.weight": pad(projection, (0, 0, 0, 1)),
            "embed_proj.bias": pad(self.embed_proj.bias - projection @ self._mean, (0, 1), value=1.0),
            "draft_w1.weight": pad(self._own_rows(self.frozen.columns[self.frozen.vocabulary]), (0, 1)),
            "markov_w2.weight": torch.cat([self.frozen.head @ self.out_proj.weight, self.unigram[:, None]], 1),
        }

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        projection, w2 = stored["embed_proj.weight"][:-1], stored["markov_w2.weight"]
        self.earlier_rows.copy_(stored["draft_w1.weight"][:, :-1])
        own = {
            "embed_proj.weight": projection / self._scale,
            "embed_proj.bias": stored["embed_proj.bias"][:-1] + projection @ self._mean.cpu(),
            "down_proj.weight": torch.zeros_like(self.down_proj.weight),
            "out_proj.weight": torch.linalg.lstsq(self.frozen.head.cpu(), w2[:, :-1], 1e-5, driver="gelsd").solution,
            "unigram": w2[:, -1],
        }
        self.load_state_dict(self.state_dict() | own | {name: stored[name] for name in filter(_is_mixer, stored)})

    def _standardized(self, tokens: Tensor) -> Tensor:
        return (self.frozen.embedding[tokens] - self._mean) * self._scale

    def _own_rows(self, columns: Tensor) -> Tensor:
        embedded = self._standardized(self.frozen.vocabulary[columns])
        return self.earlier_rows[columns].add(self.down_proj(silu(self.up_proj(embedded))))


def _is_mixer(name: str) -> bool:
    return name.startswith(("gate_proj", "joint_proj"))
