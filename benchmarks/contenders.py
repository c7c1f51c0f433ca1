"""dspark and its peers behind one interface. Each samples from the whole distribution, and never stops early."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import llama_tools

import dspark
from dspark._generation.llm import pipeline_of

Prompt = Sequence[int]


class Contender:
    def speed(self, prompt: Prompt, tokens: int, temperature: float) -> float:
        """One user's tokens a second, from the first token on."""
        raise NotImplementedError

    def serve(self, prompts: Sequence[Prompt], tokens: int) -> None:
        """Answers all the prompts at once, greedily."""
        raise NotImplementedError


def _rate(counts: Iterable[int]) -> float:
    """Of tokens that arrive in groups of these sizes."""
    groups = iter(counts)
    next(groups)
    started = time.perf_counter()
    return sum(groups) / (time.perf_counter() - started)


class Dspark(Contender):
    def __init__(self, model: str | Path, drafter: str | None, threads: int) -> None:
        self.llm = dspark.LLM(model, drafter=drafter, threads=threads, device="cpu", prefix_cache=False)

    def speed(self, prompt: Prompt, tokens: int, temperature: float) -> float:
        params = dspark.SamplingParams(max_tokens=tokens, temperature=temperature, ignore_eos=True)
        return _rate(len(delta.token_ids) for delta in pipeline_of(self.llm).start(prompt, params).deltas())

    def serve(self, prompts: Sequence[Prompt], tokens: int) -> None:
        self.llm.generate(prompts, dspark.SamplingParams(max_tokens=tokens, temperature=0, ignore_eos=True))


class Binding(Contender):
    """llama-cpp-python. `lookup` is the longest match and the number of drafts."""

    def __init__(self, model: Path, threads: int, flash: bool, lookup: tuple[int, int] | None = None) -> None:
        from llama_cpp import Llama
        from llama_cpp.llama_speculative import LlamaPromptLookupDecoding

        drafter = LlamaPromptLookupDecoding(*lookup) if lookup else None
        options = {"n_threads": threads, "n_threads_batch": threads, "flash_attn": flash, "draft_model": drafter}
        self._llama = Llama(str(model), n_ctx=1024, logits_all=bool(lookup), verbose=False, **options)

    def speed(self, prompt: Prompt, tokens: int, temperature: float) -> float:
        self._llama.reset()
        stream = self._llama.generate(prompt, top_k=0, top_p=1, min_p=0, temp=temperature, repeat_penalty=1)
        return _rate(1 for _ in itertools.islice(stream, tokens))


class Server(Contender):
    def __init__(self, call: Any) -> None:
        self._call = call

    @classmethod
    @contextmanager
    def open(
        cls, program: Path, model: Path, threads: int, flash: bool, *extra: Any, users: int = 1
    ) -> Iterator["Server"]:
        sizes = ["--threads", threads, "--parallel", users, "--ctx-size", 1024 * users, "--cache-ram", 0]
        with llama_tools.server(program, "-m", model, *sizes, "--flash-attn", "on" if flash else "off", *extra) as call:
            yield cls(call)

    def speed(self, prompt: Prompt, tokens: int, temperature: float) -> float:
        timings = self._complete(prompt, tokens, temperature)["timings"]
        return 1000 * (timings["predicted_n"] - 1) / timings["predicted_ms"]

    def serve(self, prompts: Sequence[Prompt], tokens: int) -> None:
        self._complete(prompts, tokens, 0)

    def _complete(self, prompt: Any, tokens: int, temperature: float) -> Any:
        # Greedy decoding is fastest there as a top-k of 1.
        samplers = {"samplers": ["temperature"]} if temperature else {"samplers": ["top_k", "temperature"], "top_k": 1}
        body = {"prompt": prompt, "n_predict": tokens, "temperature": temperature, "ignore_eos": True}
        return self._call("completion", body | samplers | {"cache_prompt": False})


class Transformers(Contender):
    def __init__(self, model: str, dtype: str, threads: int, lookup: int | None = None) -> None:
        import torch
        from transformers import AutoModelForCausalLM

        torch.set_num_threads(threads)
        self._model, self._lookup = AutoModelForCausalLM.from_pretrained(model, dtype=dtype), lookup

    def speed(self, prompt: Prompt, tokens: int, temperature: float) -> float:
        import torch

        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0} if temperature else {"do_sample": False}
        self._arrivals: list[tuple[float, int]] = []
        inputs = torch.tensor([prompt])
        self._model.generate(
            inputs,
            attention_mask=torch.ones_like(inputs),
            max_new_tokens=tokens,
            min_new_tokens=tokens,
            prompt_lookup_num_tokens=self._lookup,
            streamer=self,
            **sampling,
        )
        _, (started, _), *later = self._arrivals
        return sum(count for _, count in later) / (later[-1][0] - started)

    def put(self, tokens: Any) -> None:
        """As a streamer, it is given the prompt and then each step's tokens."""
        self._arrivals.append((time.perf_counter(), tokens.numel()))

    def end(self) -> None:
        pass
