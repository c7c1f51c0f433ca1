"""The network of a multi-token prediction (MTP) head.

A head is one more layer of the target's kind. Its row for position t joins the target's last state at t with the
embedding of token t + 1, and predicts token t + 2.
"""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache
from transformers.masking_utils import LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING

from dspark._torch.drafters.checkpoint import Checkpoint
from dspark._torch.drafters.parts import Loader, Vocabulary, short_config
from dspark._torch.target import TorchTarget


@dataclass(frozen=True)
class Layout:
    """Where a family stores its head. In a name, `{n}` stands for the number of the target's layers."""

    layer: str
    """The prefix of the tensors of the decoder layer."""
    embedding_norm: str
    state_norm: str
    projection: str
    final_norm: str


_DEEPSEEK = Layout(
    layer="model.layers.{n}.",
    embedding_norm="model.layers.{n}.enorm.weight",
    state_norm="model.layers.{n}.hnorm.weight",
    projection="model.layers.{n}.eh_proj.weight",
    final_norm="model.layers.{n}.shared_head.norm.weight",
)
_QWEN = Layout(
    layer="mtp.layers.0.",
    embedding_norm="mtp.pre_fc_norm_embedding.weight",
    state_norm="mtp.pre_fc_norm_hidden.weight",
    projection="mtp.fc.weight",
    final_norm="mtp.norm.weight",
)
_ERNIE = Layout(
    layer="model.mtp_block.0.",
    embedding_norm="model.mtp_emb_norm.0.weight",
    state_norm="model.mtp_hidden_norm.0.weight",
    projection="model.mtp_linear_proj.0.weight",
    final_norm="model.norm.weight",
)
LAYOUTS = {
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "ernie4_5_moe": _ERNIE,
    "glm4_moe": _DEEPSEEK,
    "glm4_moe_lite": _DEEPSEEK,
    "glm_moe_dsa": _DEEPSEEK,
    "mellum": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_5_text": _QWEN,
    "qwen3_next": _QWEN,
}
"""The layout for each `model_type` of a text config."""

_NOT_THE_LAYERS = ("enorm.", "hnorm.", "eh_proj.", "shared_head.", "embed_tokens.")
"""DeepSeek stores these among the layer's tensors: the head's other parts, and copies of the target's tables."""
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN makes a plan for each new length of context, which takes longer than a whole pass."""


def layout_of(config: Any) -> Layout:
    return Layout(*(name.format(n=config.num_hidden_layers) for name in astuple(LAYOUTS[config.model_type])))


class Span(NamedTuple):
    """One request's rows in a pass of the head. They follow the rows that its cache holds."""

    cache: DynamicCache
    rows: int


class MtpHead:
    """Runs the rows of all requests in one pass, with no padding. If a model has several heads, this is the first."""

    def __init__(self, target: TorchTarget, checkpoint: Checkpoint) -> None:
        layout, loader, width = layout_of(target.config), Loader(target, checkpoint), target.hidden_size
        tensors = checkpoint.read(*(name.removesuffix("weight") for name in astuple(layout)))
        in_layer = {name.removeprefix(layout.layer): tensors[name] for name in tensors if name.startswith(layout.layer)}
        state = {f"layers.0.{name}": each for name, each in in_layer.items() if not name.startswith(_NOT_THE_LAYERS)}
        checkpoint.require(layout.final_norm, "whole MTP head")
        decoder = loader.decoder(_head_config(target.config), state | {"norm.weight": tensors[layout.final_norm]})

        self.device, self.dtype, self.vocabulary = loader.device, loader.dtype, Vocabulary(target)
        self._config, self._rotary = decoder.config, decoder.rotary_emb
        self._embedding_norm = loader.like(decoder.norm, tensors, layout.embedding_norm)
        self._state_norm = loader.like(decoder.norm, tensors, layout.state_norm)
        self._projection = loader.linear(tensors, layout.projection, inputs=2 * width, outputs=width)
        self._layer, self._final_norm = decoder.layers[0], decoder.norm
        layer_type = (getattr(self._config, "layer_types", None) or ["full_attention"])[0]
        self._layer.self_attn = _AttentionWithinSpans(self._layer.self_attn, self._config, layer_type)
        self._rotary_options = {"layer_type": layer_type} if layer_type in self._config.rope_parameters else {}

    def new_cache(self) -> DynamicCache:
        """Returns an empty cache, from which `crop` can take rows back."""
        cache: Any = DynamicCache(config=self._config)
        cache.activate_past_recording()
        return cache  # type: ignore[no-any-return]

    def run(self, spans: Sequence[Span], states: Tensor, next_tokens: Tensor) -> Tensor:
        """Adds rows to the spans' caches, and returns the head's own states for them, [rows, d], after its norm."""
        positions: list[int] = []
        for span in spans:
            first = span.cache.get_seq_length() + 1  # A row stands at its token, one ahead of its state.
            positions += range(first, first + span.rows)
        position_ids = torch.tensor([positions], device=self.device)
        joined = torch.cat([self._embedding_norm(self.vocabulary.embed(next_tokens)), self._state_norm(states)], -1)
        hidden = self._projection(joined)[None]
        rotation = self._rotary(hidden, position_ids, **self._rotary_options)
        with sdpa_kernel(_WITHOUT_CUDNN):
            output = self._layer(hidden, position_embeddings=rotation, position_ids=position_ids, cache=spans)
        normed: Tensor = self._final_norm(output if isinstance(output, Tensor) else output[0])
        return normed[0]


class _AttentionWithinSpans(nn.Module):
    """Stands in for a layer's attention, and calls it once for each request, with that request's cache."""

    def __init__(self, attention: nn.Module, config: Any, layer_type: str) -> None:
        super().__init__()
        self.attention, self._config = attention, config
        self._make_mask: Any = LAYER_PATTERN_TO_MASK_FUNCTION_MAPPING[layer_type]

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], cache: Sequence[Span], **_: Any
    ) -> tuple[Tensor | None, ...]:
        sizes = [span.rows for span in cache]
        pieces = (torch.split(each, sizes, 1) for each in (hidden_states, *position_embeddings))
        outputs = []
        for span, hidden, cos, sin in zip(cache, *pieces, strict=True):
            mask = self._make_mask(config=self._config, inputs_embeds=hidden, attention_mask=None, cache=span.cache)
            outputs.append(
                self.attention(
                    hidden_states=hidden, position_embeddings=(cos, sin), attention_mask=mask, cache=span.cache
                )
            )
        # The layer unpacks as many results as its own attention returns, and needs only the first.
        return torch.cat([output[0] for output in outputs], 1), *[None] * (len(outputs[0]) - 1)


def _head_config(target_config: Any) -> Any:
    """Returns the config of a decoder whose one layer is the head's. It attends, even in a hybrid model."""
    config = short_config(target_config, layers=1)
    attention = "indexed_attention" if hasattr(config, "index_topk") else "full_attention"
    changes = {
        "layer_types": (getattr(config, "mtp_layer_types", None) or [attention])[:1],
        "mlp_layer_types": (getattr(config, "mtp_mlp_layer_types", None) or ["sparse"])[:1],
        "indexer_types": ["full"],
        "first_k_dense_replace": 0,
    }
    for key, value in changes.items():
        if getattr(config, key, None) is not None:
            setattr(config, key, value)
    return config
