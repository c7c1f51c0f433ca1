"""The drafter being trained."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from dspark._loading.drafters import DrafterSpec
from dspark._training import copying
from dspark._training.backbone import Backbone
from dspark._training.batches import Batch
from dspark._training.logprobs import RULED_OUT, gather_logprobs
from dspark._training.markov import FrozenTables, SharedMarkov, TableMarkov


@dataclass
class Prediction:
    """For each draft [A, K]: log-probabilities of the batch's `top_ids`, and confidence logits if there are any."""

    network: Tensor
    mixture: Tensor
    """This is `network` with copying mixed in."""
    best_token: Tensor
    confidence: Tensor | None = None
    sampled_confidence: Tensor | None = None
    greedy_confidence: Tensor | None = None


class Network(nn.Module):
    def __init__(self, spec: DrafterSpec, frozen: FrozenTables, *, confidence_trains_all: bool) -> None:
        super().__init__()
        self.spec, self.frozen, self._confidence_trains_all = spec, frozen, confidence_trains_all
        self.backbone = Backbone(spec)
        self.markov_head = (SharedMarkov if spec.compact_markov else TableMarkov)(spec, frozen) if spec.head else None
        self.confidence_head = None
        if spec.confidence_reads_markov is not None:
            inputs = spec.hidden + spec.rank * spec.confidence_reads_markov
            self.confidence_head = nn.ModuleDict({"proj": nn.Linear(inputs, 1)})
        self.copy_head = copying.CopyHead(spec.hidden + 2 * spec.rank, spec.copy_head) if spec.copy_head else None

    def forward(self, batch: Batch) -> Prediction:
        spec, markov, candidate = self.spec, self.markov_head, batch.matches[..., 0]
        block = batch.previous.new_full((len(batch.previous), spec.block_size), spec.mask_token)
        block[:, 0] = batch.previous[:, 0]
        whole = self.backbone(batch.features, self.frozen.embedding[block], batch.packing)
        hidden = whole[:, -spec.num_drafts :]
        wanted = torch.cat([batch.top_ids, candidate[..., None]], -1)
        if markov is None:
            rows: tuple[Tensor, ...] = ()
            log_q, best, best_token = gather_logprobs(self.frozen, self.frozen.logits, wanted, hidden)
        else:
            rows = markov.embed(torch.stack([batch.previous, candidate][: 2 if self.copy_head else 1])).float().unbind()
            log_q, best, best_token = gather_logprobs(
                self.frozen, markov.logits, wanted, hidden, markov.mix(whole, rows[0])
            )
        network, own = log_q[..., :-1], log_q[..., -1].detach()

        confidence = None
        if self.confidence_head is not None:
            inputs = torch.cat([hidden, rows[0]], -1) if spec.confidence_reads_markov else hidden
            confidence = self.confidence_head["proj"](inputs if self._confidence_trains_all else inputs.detach())
            confidence = confidence[..., 0].float()
        prediction = Prediction(network, network, best_token, confidence, confidence)
        if self.copy_head is None:
            return prediction

        scalars = copying.describe(batch.matches, own, best, self.frozen.columns[candidate] < 0)
        gate, greedy, sampled = self.copy_head(torch.cat([hidden, *rows], -1), scalars).unbind(-1)
        gate = gate.masked_fill(batch.matches[..., 1] == 0, RULED_OUT)
        added = gate[..., None].masked_fill(batch.top_ids != candidate[..., None], RULED_OUT)
        return replace(
            prediction,
            mixture=torch.logaddexp(network, added) - nn.functional.softplus(gate)[..., None],
            best_token=torch.where(torch.logaddexp(own, gate) > best, candidate, best_token),
            sampled_confidence=None if confidence is None else confidence.detach() + sampled,
            greedy_confidence=None if confidence is None else confidence.detach() + greedy,
        )

    @torch.no_grad()
    def stored(self) -> dict[str, Tensor]:
        """Returns what it has learned, as a checkpoint holds it."""
        tensors = dict(self.backbone.state_dict())
        for prefix, part in self.named_children():
            if part is not self.backbone:
                own = getattr(part, "stored", part.state_dict)()
                tensors |= {f"{prefix}.{name}": tensor for name, tensor in own.items()}
        return tensors

    def restore(self, stored: Mapping[str, Tensor]) -> None:
        self.backbone.load_state_dict({name: stored[name] for name in self.backbone.state_dict()})
        for prefix, part in self.named_children():
            if part is not self.backbone:
                own = {name.partition(".")[2]: each.float() for name, each in stored.items() if name.startswith(prefix)}
                getattr(part, "restore", part.load_state_dict)(own)
