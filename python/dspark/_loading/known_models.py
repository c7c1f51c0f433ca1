"""The models that `drafter="auto"` knows, and how it recognises them."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple


class Sizes(NamedTuple):
    hidden: int
    layers: int
    vocab: int


@dataclass(frozen=True)
class Repository:
    """Weights on Hugging Face."""

    id: str
    licence: str


@dataclass(frozen=True)
class KnownModel:
    """A model, with what can draft for it and for its fine-tunes."""

    id: str
    sizes: Sizes
    published: Repository | None = None
    """The model's makers, or DeepSeek, trained this drafter for it."""
    smaller: Repository | None = None
    """This model of its family has the same tokenizer."""
    community: Repository | None = None
    """Someone else trained this drafter for it. It is named to the user, and never fetched unasked."""


def _deepseek(target: str) -> Repository:
    return Repository(f"deepseek-ai/dspark_{target}_block7", "no licence is known for the weights; their code is MIT")


def _z_lab(name: str) -> Repository:
    return Repository(f"z-lab/{name}", "no licence is known for the weights; their code is MIT")


def _red_hat(name: str) -> Repository:
    return Repository(f"RedHatAI/{name}", "no licence is known for the weights; their code is Apache-2.0")


def _liquid(name: str, sizes: Sizes) -> KnownModel:
    return KnownModel(f"LiquidAI/{name}", sizes, published=Repository(f"LiquidAI/{name}-DSpark", _LFM))


_APACHE = "Apache-2.0"
_GEMMA = "Gemma Terms of Use"
_LFM = "LFM Open License v1.0"
_LLAMA = "Llama 3.2 Community License"
_SMOLLM2 = Repository("HuggingFaceTB/SmolLM2-135M-Instruct", _APACHE)
_QWEN3 = Repository("Qwen/Qwen3-0.6B", _APACHE)
_QWEN2_5 = Repository("Qwen/Qwen2.5-0.5B-Instruct", _APACHE)
_QWEN2_5_CODER = Repository("Qwen/Qwen2.5-Coder-0.5B-Instruct", _APACHE)
_LLAMA_3 = Repository("meta-llama/Llama-3.2-1B-Instruct", _LLAMA)
_GEMMA_3_270M = Repository("google/gemma-3-270m-it", _GEMMA)
_GEMMA_3_1B = Repository("google/gemma-3-1b-it", _GEMMA)
_GEMMA_3_VOCABS = (262_208, 262_144)
"""llama.cpp's converter drops the embedding's padding, after which Gemma 3 12B has the sizes of Gemma 4 12B."""
_QWEN3_30B = Sizes(2048, 48, 151_936)
_QWEN3_5_27B = Sizes(5120, 64, 248_320)
_QWEN3_5_35B = Sizes(2048, 40, 248_320)
_QWEN2_5_SIZES = {
    "3B": Sizes(2048, 36, 151_936),
    "7B": Sizes(3584, 28, 152_064),
    "14B": Sizes(5120, 48, 152_064),
    "32B": Sizes(5120, 64, 152_064),
}

KNOWN_MODELS = [
    KnownModel("HuggingFaceTB/SmolLM2-360M-Instruct", Sizes(960, 32, 49_152), smaller=_SMOLLM2),
    KnownModel("HuggingFaceTB/SmolLM2-1.7B-Instruct", Sizes(2048, 24, 49_152), smaller=_SMOLLM2),
    KnownModel(
        "Qwen/Qwen3-1.7B",
        Sizes(2048, 28, 151_936),
        smaller=_QWEN3,
        community=Repository("rasyosef/Qwen3-1.7B-DSpark", _APACHE),
    ),
    KnownModel("Qwen/Qwen3-4B", Sizes(2560, 36, 151_936), published=_deepseek("qwen3_4b"), smaller=_QWEN3),
    KnownModel("Qwen/Qwen3-8B", Sizes(4096, 36, 151_936), published=_deepseek("qwen3_8b"), smaller=_QWEN3),
    KnownModel("Qwen/Qwen3-14B", Sizes(5120, 40, 151_936), published=_deepseek("qwen3_14b"), smaller=_QWEN3),
    KnownModel("Qwen/Qwen3-32B", Sizes(5120, 64, 151_936), smaller=_QWEN3),
    KnownModel("Qwen/Qwen3-30B-A3B", _QWEN3_30B, smaller=_QWEN3, community=_red_hat("Qwen3-30B-A3B-speculator.dflash")),
    KnownModel(
        "Qwen/Qwen3-Coder-30B-A3B-Instruct", _QWEN3_30B, smaller=_QWEN3, community=_z_lab("Qwen3-Coder-30B-A3B-DFlash")
    ),
    KnownModel("Qwen/Qwen3.5-4B", Sizes(2560, 32, 248_320), community=_z_lab("Qwen3.5-4B-DFlash")),
    KnownModel("Qwen/Qwen3.5-9B", Sizes(4096, 32, 248_320), community=Repository("z-lab/Qwen3.5-9B-DFlash", _APACHE)),
    KnownModel("Qwen/Qwen3.5-27B", _QWEN3_5_27B, community=_z_lab("Qwen3.5-27B-DFlash")),
    KnownModel("Qwen/Qwen3.6-27B", _QWEN3_5_27B, community=_z_lab("Qwen3.6-27B-DFlash")),
    KnownModel("Qwen/Qwen3.8-27B", _QWEN3_5_27B, community=_z_lab("Qwen3.8-27B-DFlash2")),
    KnownModel("Qwen/Qwen3.5-35B-A3B", _QWEN3_5_35B, community=_z_lab("Qwen3.5-35B-A3B-DFlash")),
    KnownModel("Qwen/Qwen3.6-35B-A3B", _QWEN3_5_35B, community=_red_hat("Qwen3.6-35B-A3B-speculator.dspark")),
    *(KnownModel(f"Qwen/Qwen2.5-{size}-Instruct", sizes, smaller=_QWEN2_5) for size, sizes in _QWEN2_5_SIZES.items()),
    KnownModel("Qwen/Qwen2.5-72B-Instruct", Sizes(8192, 80, 152_064), smaller=_QWEN2_5),
    *(
        KnownModel(f"Qwen/Qwen2.5-Coder-{size}-Instruct", sizes, smaller=_QWEN2_5_CODER)
        for size, sizes in _QWEN2_5_SIZES.items()
    ),
    KnownModel(
        "meta-llama/Llama-3.2-1B-Instruct",
        Sizes(2048, 16, 128_256),
        community=Repository("rasyosef/Llama-3.2-1B-Instruct-DSpark", _LLAMA),
    ),
    KnownModel(
        "meta-llama/Llama-3.2-3B-Instruct",
        Sizes(3072, 28, 128_256),
        smaller=_LLAMA_3,
        community=Repository("rasyosef/Llama-3.2-3B-Instruct-DSpark", _LLAMA),
    ),
    KnownModel(
        "meta-llama/Llama-3.1-8B-Instruct",
        Sizes(4096, 32, 128_256),
        smaller=_LLAMA_3,
        community=_z_lab("LLaMA3.1-8B-Instruct-DFlash-UltraChat"),
    ),
    KnownModel("meta-llama/Llama-3.3-70B-Instruct", Sizes(8192, 80, 128_256), smaller=_LLAMA_3),
    KnownModel("google/gemma-4-12B-it", Sizes(3840, 48, 262_144), published=_deepseek("gemma4_12b")),
    KnownModel(
        "google/gemma-4-E2B-it",
        Sizes(1536, 35, 262_144),
        community=Repository("rasyosef/gemma-4-E2B-it-dspark", _APACHE),
    ),
    KnownModel(
        "google/gemma-4-E4B-it",
        Sizes(2560, 42, 262_144),
        community=Repository("rasyosef/gemma-4-E4B-it-dspark", _APACHE),
    ),
    KnownModel(
        "google/gemma-4-26B-A4B-it",
        Sizes(2816, 30, 262_144),
        community=Repository("z-lab/gemma-4-26B-A4B-it-DFlash", _APACHE),
    ),
    KnownModel(
        "google/gemma-4-31B-it", Sizes(5376, 60, 262_144), community=_red_hat("gemma-4-31B-it-speculator.dflash")
    ),
    *(KnownModel("google/gemma-3-4b-it", Sizes(2560, 34, vocab), smaller=_GEMMA_3_270M) for vocab in _GEMMA_3_VOCABS),
    *(KnownModel("google/gemma-3-12b-it", Sizes(3840, 48, vocab), smaller=_GEMMA_3_1B) for vocab in _GEMMA_3_VOCABS),
    *(KnownModel("google/gemma-3-27b-it", Sizes(5376, 62, vocab), smaller=_GEMMA_3_1B) for vocab in _GEMMA_3_VOCABS),
    _liquid("LFM2.5-1.2B-Instruct", Sizes(2048, 16, 65_536)),
    _liquid("LFM2.5-2.6B", Sizes(2048, 30, 128_000)),
    _liquid("LFM2.5-8B-A1B", Sizes(2048, 24, 128_000)),
    # It has the sizes of LFM2.5-1.2B, and is listed so that it is not given that model's drafter.
    KnownModel("LiquidAI/LFM2-1.2B", Sizes(2048, 16, 65_536)),
    KnownModel(
        "openbmb/MiniCPM5-2B", Sizes(2048, 42, 130_560), published=Repository("openbmb/MiniCPM5-2B-DSpark", _APACHE)
    ),
    KnownModel(
        "microsoft/Phi-4-mini-instruct",
        Sizes(3072, 32, 200_064),
        community=Repository("rasyosef/Phi-4-mini-instruct-DSpark", "MIT"),
    ),
    KnownModel("openai/gpt-oss-20b", Sizes(2880, 24, 201_088), community=_z_lab("gpt-oss-20b-DFlash")),
]


def recognize(names: Iterable[str], sizes: Sizes) -> KnownModel | None:
    """Returns the known model that a model is, or was made from.

    Sizes count for more than names do, since files are renamed freely and a fine-tune keeps the sizes of its base.
    Among known models of the same sizes, the name decides, and failing that the first is taken.
    """
    same_sizes = [known for known in KNOWN_MODELS if known.sizes == sizes]
    named = (known for name in names for known in same_sizes or KNOWN_MODELS if _mentions(name, known))
    return next(named, same_sizes[0] if same_sizes else None)


def target_of(drafter: str) -> str | None:
    """Returns the model that a known drafter was trained for."""
    pairs = ((known, each) for known in KNOWN_MODELS for each in (known.published, known.community) if each)
    return next((known.id for known, each in pairs if each.id.lower() == drafter.lower()), None)


def _mentions(name: str, known: KnownModel) -> bool:
    """Says whether a name such as "Meta Llama 3.1 8B" or "qwen3-4b-Q4_K_M.gguf" holds that of a known model."""
    own = re.sub("-(instruct|it)$", "", known.id.partition("/")[2].lower())
    return f"-{_words(own)}-" in f"-{_words(name)}-"


def _words(name: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", name.lower()))
