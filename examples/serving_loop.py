"""DSpark in a hand-written, batched, sampling PyTorch decoding loop, with only the stage classes.

python examples/serving_loop.py
"""

from time import perf_counter
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import dspark

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Batch:
    """The stack's own part: a padded KV cache, in which padding and rejected drafts are masked out."""

    def __init__(self, model: Any, requests: int, layer_ids: list[int]) -> None:
        self.model, self.layer_ids, self.cache = model, layer_ids, DynamicCache()
        self.mask = torch.zeros(requests, 0, dtype=torch.bool)

    def forward(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Runs right-padded tokens [R, W]. Returns logits [R, W, V] and features [R · W, m·d]."""
        output = self.model(
            input_ids=tokens,
            position_ids=self.mask.sum(1, keepdim=True) + torch.arange(tokens.shape[1]),
            attention_mask=torch.cat([self.mask, torch.ones_like(tokens, dtype=torch.bool)], 1),
            cache=self.cache,
            output_hidden_states=True,
        )
        return output.logits, torch.cat([output.hidden_states[i + 1] for i in self.layer_ids], -1).flatten(0, 1)

    def keep(self, counts: torch.Tensor, width: int) -> None:
        """Of the rows just run, keeps each request's first `counts`."""
        self.mask = torch.cat([self.mask, torch.arange(width) < counts[:, None]], 1)


@torch.no_grad()
def generate(
    model: Any, drafter: dspark.Drafter, prompts: list[list[int]], params: dspark.SamplingParams
) -> tuple[list[list[int]], int]:
    """Returns each prompt's answer, and the number of passes that the batch took."""
    # The planner learns what rounds cost as it goes. A server would keep one for its whole life.
    planner = dspark.Planner(drafter.calibration)
    verifier = dspark.Verifier()
    slots = torch.arange(len(prompts))
    no_drafts, no_lengths = dspark.Draft(torch.zeros(len(prompts), 0, dtype=torch.int64)), torch.zeros_like(slots)
    batch = Batch(model, len(prompts), drafter.layer_ids)

    def commit(tokens: torch.Tensor, features: torch.Tensor, counts: torch.Tensor) -> None:
        batch.keep(counts, tokens.shape[1])
        drafter.extend(slots, features, counts, starts=slots * tokens.shape[1], tokens=tokens.flatten())

    # The prompts. Verifying no drafts just samples each first token.
    tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(prompt) for prompt in prompts], batch_first=True)
    counts = torch.tensor([len(prompt) for prompt in prompts])
    logits, features = batch.forward(tokens)
    commit(tokens, features, counts)
    verdict = verifier.verify(no_drafts, no_lengths, logits[slots, counts - 1], params, positions=counts)
    answers: list[list[int]] = [[] for _ in prompts]
    passes = 1

    while True:
        for answer, emitted in zip(answers, verdict.tokens.tolist(), strict=True):
            for token in emitted:
                if token >= 0 and room(answer, params):
                    answer.append(token)
        remaining = torch.tensor([room(answer, params) for answer in answers])
        if not remaining.any():
            drafter.release(slots)
            return answers, passes
        anchors = torch.tensor([answer[-1] for answer in answers])

        context_lengths = batch.mask.sum(1)
        draft, lengths, started = no_drafts, no_lengths, perf_counter()
        if planner.should_draft(context_lengths):
            draft = drafter.propose(slots, anchors, params)
            lengths = planner.plan(draft, params, limits=(remaining - 1).clamp(min=0))
        drafted = perf_counter()

        tokens = torch.cat([anchors[:, None], draft.tokens[:, : lengths.max()]], 1)
        logits, features = batch.forward(tokens)
        verified = logits[torch.arange(tokens.shape[1]) <= lengths[:, None]]
        verdict = verifier.verify(draft, lengths, verified, params, positions=context_lengths + 1)
        if (verdict.accepted < 0).any():
            raise RuntimeError("the model gave NaN logits")
        # The anchor and the accepted drafts stay. A finished request rides along, and keeps nothing.
        commit(tokens, features, (1 + verdict.accepted) * (remaining > 0))
        planner.observe(verdict.accepted, step_seconds=perf_counter() - drafted, draft_seconds=drafted - started)
        passes += 1


def room(answer: list[int], params: dspark.SamplingParams) -> int:
    """How many more tokens an answer may take."""
    return 0 if answer and answer[-1] in params.stop_token_ids else params.max_tokens - len(answer)


def main() -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    questions = ["Why is the sky blue?", "Write a Python function that adds two numbers."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    params = dspark.SamplingParams(temperature=0.7, max_tokens=48, stop_token_ids=[tokenizer.eos_token_id])
    answers, passes = generate(model, dspark.Drafter.load("auto", target=model), prompts, params)
    print(*tokenizer.batch_decode(answers, skip_special_tokens=True), f"({passes} passes)", sep="\n\n")


if __name__ == "__main__":
    main()
