"""The entry point for `model.generate(custom_generate=dspark.generate)`. It imports torch only when called."""

from typing import Any

from dspark.errors import InvalidArgument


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
    stop_strings: Any = None,
    token_healing: bool | None = None,
    **model_kwargs: Any,
) -> Any:
    """Decodes speculatively inside transformers. Pass this function to `model.generate` as its `custom_generate`.

    `model.generate` then takes its usual arguments, `streamer` and `stop_strings` included, and returns its usual
    result. What dspark cannot do, such as beam search, is refused by name. Give `drafter`, `schedule` and
    `token_streamer` to `model.generate`, which passes them on. It supplies the other arguments itself.

    Args:
        model: The transformers model.
        input_ids: The prompts' token ids, padded on the left.
        logits_processor: The call's logits processors.
        stopping_criteria: The call's stopping criteria.
        generation_config: The call's generation config.
        drafter: What proposes tokens, as for `LLM`.
        schedule: How many drafts are verified in a round, as for `LLM`.
        token_streamer: A second name for `streamer`.
        stop_strings: Strings that end an answer. They need `tokenizer=` too.
        token_healing: This is refused if it is true.
        **model_kwargs: The model's other inputs, such as `attention_mask`.

    Returns:
        The sequences, or a `GenerateDecoderOnlyOutput` under `return_dict_in_generate`.

    Example:
        >>> inputs = tokenizer("The capital of France is", return_tensors="pt")
        >>> output = model.generate(**inputs, max_new_tokens=32, custom_generate=dspark.generate)
    """
    # `stop_strings` and `token_healing` are in the signature so that transformers leaves them to us. It would
    # otherwise fail on them, for want of the tokenizer that it drops when it is given a `custom_generate`.
    import transformers

    from dspark._generation.custom_generate.arguments import HiddenArguments, refuse_unsupported
    from dspark._generation.custom_generate.generation import Generation
    from dspark._generation.custom_generate.steps import Streamers

    hidden = HiddenArguments.of_caller(model)
    streamers = Streamers(hidden.streamer, None if token_streamer is hidden.streamer else token_streamer)
    try:
        if generation_config is None:
            raise InvalidArgument(
                "pass this function to transformers: model.generate(..., custom_generate=dspark.generate)"
            )
        if token_streamer is not None and token_streamer is not hidden.streamer:
            token_streamer.put(input_ids.cpu())  # transformers has done this for `streamer`.
        generation_config.token_healing = token_healing
        mask = model_kwargs.get("attention_mask")
        mask = (input_ids.new_ones(input_ids.shape) if mask is None else mask).bool()
        refuse_unsupported(model, generation_config, hidden, model_kwargs, input_ids, mask)
        processors = transformers.LogitsProcessorList(logits_processor or ())
        criteria = transformers.StoppingCriteriaList(stopping_criteria or ())
        if stop_strings is not None:
            if hidden.tokenizer is None:
                raise InvalidArgument("stop_strings needs the model's tokenizer; pass tokenizer= to generate")
            criteria.append(transformers.StopStringCriteria(hidden.tokenizer, stop_strings))
        generation = Generation(model, input_ids, mask, processors, criteria, generation_config)
        return generation.run(drafter, schedule, streamers, model_kwargs)
    finally:
        streamers.end()  # Whoever reads a stream on another thread waits for this, even after an error.
