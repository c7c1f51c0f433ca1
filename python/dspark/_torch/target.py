"""A transformers model as the engine's target."""

import inspect
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from dspark import _devices
from dspark._targets import Loaded, Segment, end_tokens
from dspark._text import Tokenizer
from dspark._torch.description import Description, readable
from dspark._torch.packed import PackedAttention
from dspark.errors import InvalidArgument, Unsupported

_PASS = threading.RLock()
"""A pass borrows the model's config and hooks, so passes take turns."""


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """cuDNN makes a plan for each new length of context, which takes longer than a whole pass."""
    switches: Any = torch.backends.cuda
    was_on = switches.cudnn_sdp_enabled()
    switches.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        switches.enable_cudnn_sdp(was_on)


class TorchTarget(Description):
    """Runs packed rows where the model allows it, and otherwise one pass for each request.

    The model is changed only during a pass: its attention function is swapped, and hooks read its layers.
    """

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.results_on = "cpu"
        """The device of the backend that reads its results."""
        inner = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
        self._accepts = set(inspect.signature(inner.forward).parameters)
        layers = DynamicCache(config=self.config).layers
        plain = all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in layers)
        if not plain or getattr(inner, "_is_stateful", False) or not self._accepts & {"cache", "past_key_values"}:
            raise Unsupported(
                f"a {self.config.model_type} model keeps recurrent, convolutional or compressed state, which cannot be "
                "rolled back after a rejected draft; use a model whose cache holds only keys and values"
            )
        if model.config.is_encoder_decoder:
            raise Unsupported(
                f"{self.config.model_type} is an encoder-decoder model; dspark runs causal language models"
            )
        stacks = (module for module in inner.get_decoder().modules() if isinstance(module, torch.nn.ModuleList))
        self._layers = next((stack for stack in stacks if len(stack) == self.num_layers), None)
        self._caches: dict[int, DynamicCache] = {}
        self._packed: PackedAttention | None = None
        self._try_packing([getattr(layer, "sliding_window", None) for layer in layers] or [None] * self.num_layers)

    @property
    def is_packed(self) -> bool:
        return self._packed is not None

    def forward(self, segments: Sequence[Segment], layer_ids: Sequence[int]) -> tuple[Tensor, Tensor]:
        with _PASS, torch.no_grad(), _without_cudnn_attention():
            if self._packed:
                with self._packed.serving(self.config, segments):
                    results = [self._run(segments, layer_ids, use_cache=False)]
            else:
                results = [self._run([segment], layer_ids, **self._rewound(segment)) for segment in segments]
        logits, features = (
            readable(parts[0] if len(parts) == 1 else torch.cat(parts), self.results_on)
            for parts in zip(*results, strict=True)
        )
        return logits, features

    def release(self, requests: Sequence[int]) -> None:
        for request in requests:
            self._caches.pop(request, None)
            if self._packed:
                self._packed.release(request)

    def _rewound(self, segment: Segment) -> dict[str, Any]:
        """The arguments that give the model a request's cache, cut back to where the segment starts."""
        request, start, _, _ = segment
        if start == 0:
            # With no config every layer keeps all its keys, and a window is left to the mask. So any crop is exact.
            self._caches[request] = DynamicCache()
        cache: Any = self._caches[request]
        # Layer by layer, since an interrupted pass leaves their lengths unequal.
        for layer in cache.layers:
            if (excess := layer.get_seq_length() - start) > 0:
                layer.crop(-excess)
        return {"cache" if "cache" in self._accepts else "past_key_values": cache, "use_cache": True}

    def _run(self, segments: Sequence[Segment], layer_ids: Sequence[int], **options: Any) -> tuple[Tensor, Tensor]:
        tokens: list[int] = []
        positions: list[int] = []
        wanted: list[int] = []
        for _, start, own, logits in segments:
            tokens += own
            positions += range(start, start + len(own))
            wanted += range(len(tokens) - logits, len(tokens))
        inputs = torch.tensor([tokens, positions], device=self.model.device)
        kept = torch.tensor(wanted, dtype=torch.long, device=inputs.device)
        if "position_ids" in self._accepts:
            options["position_ids"] = inputs[1:]
        if "logits_to_keep" in self._accepts:
            options["logits_to_keep"] = kept
        with self._reading(layer_ids) as states:
            output = self.model(input_ids=inputs[:1], return_dict=True, **options).logits[0]
        features = [state.reshape(len(tokens), -1).to(output.device) for state in states] or [
            output.new_empty(len(tokens), 0)
        ]
        return output if "logits_to_keep" in options else output[kept.to(output.device)], torch.cat(features, -1)

    @contextmanager
    def _reading(self, layer_ids: Sequence[int]) -> Iterator[list[Tensor]]:
        """Collects what leaves each of those layers, as it enters the next."""
        states: list[Tensor] = []

        def read(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            states.append((args[0] if args else kwargs["hidden_states"]).clone())

        with ExitStack() as hooks:
            for layer_id in layer_ids:
                if self._layers is None:
                    raise Unsupported(
                        f"cannot find the layers of this {self.config.model_type} model; use drafter='copy'"
                    )
                hooks.enter_context(self._layers[layer_id + 1].register_forward_pre_hook(read, with_kwargs=True))
            yield states

    def _try_packing(self, windows: list[int | None]) -> None:
        """Packs only if that gives the logits that the model's own attention and cache give."""
        # These rotate by the longest position in a pass, which would tie one request's result to another's.
        scaled_by_length = any(
            kind in str(getattr(self.config, "rope_parameters", "")) for kind in ("dynamic", "longrope")
        )
        if scaled_by_length or "position_ids" not in self._accepts or self.max_positions < 8:
            return

        def trial() -> Tensor:
            tokens = [token * 37 % self.vocab_size for token in range(1, 10)]
            try:
                self.forward([(-1, 0, tokens[:4], 1)], [])
                return self.forward([(-2, 0, tokens[4:7], 3), (-1, 3, tokens[7:], 2)], [])[0].float()
            finally:
                self.release([-1, -2])

        expected = trial()
        self._packed = PackedAttention(windows)
        try:
            error = float((trial() - expected).norm() / (expected - expected.mean(-1, keepdim=True)).norm())
        except Exception:  # Whatever a model raises on meeting this attention function, its own still works.
            error = float("inf")
        if not error < (1e-3 if self.model.dtype.itemsize >= 4 else 0.1):
            self._packed = None


def adopt(model: Any, text: Tokenizer | None, *, device: str, dtype: str, threads: int | None) -> Loaded:
    """Uses a loaded model as it is."""
    target = TorchTarget(model)
    own_device, own_dtype = str(model.device), str(model.dtype).removeprefix("torch.")
    if device not in ("auto", own_device, model.device.type) or dtype not in ("auto", own_dtype):
        raise InvalidArgument(
            f"the model is {own_dtype} on {own_device}, and is not copied; move it yourself, with model.to(...)"
        )
    listed = getattr(getattr(model, "generation_config", model.config), "eos_token_id", None)
    backend = _devices.beside(own_device, "float32" if own_dtype == "float32" else dtype, threads)
    target.results_on, name = backend.name, model.name_or_path or type(model).__name__
    return Loaded(target, name, "torch", own_device, own_dtype, text, end_tokens(listed, text), backend)


def load_pretrained(folder: Path, text: Tokenizer | None, *, device: str, dtype: str, threads: int | None) -> Loaded:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InvalidArgument(
            f"device {device!r} cannot be used ({str(error).splitlines()[0]}); use device='cpu'"
        ) from None
    if dtype == "auto" and device == "cpu":
        dtype = "float32"
    try:
        loader: Any = transformers.AutoModelForCausalLM
        model, report = loader.from_pretrained(
            folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # transformers and safetensors share no narrower class.
        raise InvalidArgument(
            f"transformers cannot load {folder} as a causal LM: {str(error).splitlines()[0]}"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise InvalidArgument(
            f"{folder} lacks the tensor {missing[0]}; check that its weights and config.json belong together"
        )
    if text is None and (folder / "tokenizer_config.json").exists():
        text = Tokenizer.wrap(transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False))
    return adopt(model.to(device), text, device="auto", dtype="auto", threads=threads)
