"""Forcing a model through texts on which a drafter is wrong at every depth in turn."""

import numpy as np
from toys import greedy, table_drafter

VOCAB = 160
NUM_DRAFTS = 7


def counting_drafter(folder):
    """Follows each token by the next id."""
    return table_drafter(folder, 30 * np.roll(np.eye(VOCAB), 1, axis=1), hidden=48, target_layer_ids=[-1, 0])


def text_with_rejections(seed, laps=1):
    """Returns an answer on which `counting_drafter` gets 0, 1, ... and then all drafts accepted, `laps` times."""
    random = np.random.default_rng(seed)
    text = [int(random.integers(VOCAB))]
    for accepted in [*range(NUM_DRAFTS + 1)] * laps:
        text += [(text[-1] + 1 + step) % VOCAB for step in range(accepted)]
        text.append((text[-1] + int(random.integers(2, VOCAB))) % VOCAB)
    return text


def forced_logits(llm, prompts, answers, **options):
    """Makes each prompt get its answer. Returns the completions, and for each the logits before its tokens."""
    found = [[] for _ in prompts]

    def forcing(answer, rows):
        def record_and_force(_, logits):
            rows.append(logits.copy())
            return np.where(np.arange(len(logits)) == answer[len(rows) - 1], 0, -np.inf).astype(np.float32)

        return greedy(len(answer), ignore_eos=True, logits_processors=[record_and_force])

    completions = llm.generate(prompts, [forcing(*pair) for pair in zip(answers, found, strict=True)], **options)
    assert [each.token_ids for each in completions] == answers, [each.error for each in completions]
    return completions, [np.array(rows) for rows in found]
