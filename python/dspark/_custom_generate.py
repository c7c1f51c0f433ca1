"""The entry point for `model.generate(custom_generate=dspark.generate)`. It imports torch only when called."""

from typing import Any


def generate(
    model: Any,
    input_ids: Any,
    logits_processor: Any = None,
    stopping_criteria: Any = None,
    generation_config: Any = None,
    *,
    drafter: Any = "auto",
    schedule: Any = "auto",
    token_streamer: Any = None,
    **model_kwargs: Any,
) -> Any:
    """Speculative decoding inside transformers: `model.generate(**inputs, custom_generate=dspark.generate)`.

    `drafter` and `schedule` are as for `LLM`. `token_streamer` takes the place of `streamer`, which
    transformers does not pass on. Logits processors and stopping criteria are called for one row at a time.
    """
    from dspark._torch.generation import Generation

    generation = Generation(model, input_ids, logits_processor, stopping_criteria, generation_config, model_kwargs)
    return generation.run(drafter, schedule, token_streamer)
