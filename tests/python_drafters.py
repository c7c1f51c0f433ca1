"""Drafters as users write them, each with the logits `table[previous token]`."""

import numpy as np
import torch
from toys import softmax

import dspark


class Recorder:
    """Keeps each slot's context, checks the engine's side of the bargain, and proposes the anchor again."""

    def __init__(self, layer_ids=(), num_drafts=3):
        self.layer_ids, self.num_drafts = list(layer_ids), num_drafts
        self.tokens, self.features, self.seen = {}, {}, []

    def extend(self, slots, features, counts, tokens=None, positions=None):
        ends = np.cumsum(counts)
        assert len(features) == len(tokens) == ends[-1] and len(set(slots)) == len(slots) and all(counts)
        for slot, count, end, position in zip(slots, counts, ends, positions, strict=True):
            assert position == len(self.tokens.setdefault(slot, []))
            self.tokens[slot] += tokens[end - count : end].tolist()
            self.features.setdefault(slot, []).extend(features[end - count : end])

    def propose(self, slots, anchors, params):
        for slot, anchor in zip(slots, anchors, strict=True):
            self.seen.append((slot, [*self.tokens[slot], int(anchor)], np.array(self.features[slot])))
        return self.draft(anchors, params)

    def draft(self, anchors, params):
        return dspark.Draft(np.repeat(anchors[:, None], self.num_drafts, 1))

    def release(self, slots):
        for slot in slots:
            del self.tokens[slot], self.features[slot]


class Stateless:
    layer_ids, num_drafts = (), 4

    def __init__(self, table):
        self.table = np.asarray(table, np.float32)

    def extend(self, slots, features, counts, **more):
        pass

    def release(self, slots):
        pass


class Likeliest(Stateless):
    """Gives tokens alone."""

    def tokens(self, anchors):
        tokens = [anchors]
        for _ in range(self.num_drafts):
            tokens.append(self.table[tokens[-1]].argmax(-1))
        return np.stack(tokens, 1)

    def propose(self, slots, anchors, params):
        return dspark.Draft(self.tokens(anchors)[:, 1:])


class SelfSampling(Stateless):
    """Samples with noise of its own, and gives the probabilities. It may give fewer drafts than it could."""

    def __init__(self, table, width=4):
        super().__init__(table)
        self.width, self.random = width, np.random.default_rng(0)

    def propose(self, slots, anchors, params):
        tokens, probs = [anchors], []
        for _ in range(self.width):
            logits = self.table[tokens[-1]]
            probs.append(softmax(logits))
            tokens.append((logits + self.random.gumbel(size=logits.shape)).argmax(-1))
        return self.draft(np.stack(tokens[1:], 1), np.stack(probs, 1))

    def draft(self, tokens, probs):
        return dspark.Draft(tokens, probs, probs.max(-1))


class Stepping(torch.nn.Module, Stateless):
    """A PyTorch module that lets dspark draw."""

    def __init__(self, table):
        super().__init__()
        self.logits = torch.nn.Embedding.from_pretrained(torch.tensor(table).float(), freeze=False)

    def propose(self, slots, anchors, params):
        return dspark.Draft.sample(lambda _, previous: self.logits(previous), anchors, params, self.num_drafts)


class WithOurHead(Stateless):
    """A backbone of zeros under a `SequentialHead`."""

    def __init__(self, table, device="cpu"):
        super().__init__(table)
        self.vocab = vocab = len(self.table)
        weights = {
            "markov_head.markov_w1.weight": np.eye(vocab),
            "markov_head.markov_w2.weight": self.table.T,
            "confidence_head.proj.weight": np.linspace(-1, 2, 2 + vocab)[None],
        }
        self.head = dspark.SequentialHead(weights, self.num_drafts, device=device)

    def propose(self, slots, anchors, params):
        hidden, base = (np.zeros((len(slots), self.num_drafts, width), np.float32) for width in (2, self.vocab))
        return self.head.sample(hidden, base, anchors, params)


class Wrapping:
    """Forwards everything to a `dspark.Drafter`."""

    def __init__(self, drafter):
        self.layer_ids, self.num_drafts, self.calibration = drafter.layer_ids, drafter.num_drafts, drafter.calibration
        self.extend, self.propose, self.release = drafter.extend, drafter.propose, drafter.release


KINDS = {
    "tokens alone": Likeliest,
    "own probabilities": SelfSampling,
    "a short block": lambda table: SelfSampling(table, width=2),
    "Draft.sample": Stepping,
    "our head": WithOurHead,
}
