"""What vLLM must know of our speculator before it builds one."""

import copy
import os
import warnings
from pathlib import Path
from typing import Any

import vllm
from vllm.v1.worker.gpu.spec_decode.speculator_config import SpeculatorConfig

from dspark._export.commands import VLLM_METHOD
from dspark._loading import drafters, hub
from dspark._vllm import SUPPORTED
from dspark.errors import InvalidArgument


class RustSpeculatorConfig(SpeculatorConfig):
    """The drafter keeps its own weights and cache, so to vLLM it is no draft model."""

    speculator_class = "dspark._vllm.speculator.RustSpeculator"
    supported_options = frozenset({"speculator_options"})
    uses_target_hidden_states = True
    adaptive_verification_uses_draft_logits = False

    @classmethod
    def default_model(cls, spec: Any) -> str:
        return "auto"

    @classmethod
    def configure(cls, spec: Any) -> None:
        if not vllm.__version__.startswith(f"{SUPPORTED}."):
            warnings.warn(f"dspark's plugin supports vLLM {SUPPORTED}, and this is {vllm.__version__}", stacklevel=1)
        super().configure(spec)
        spec.model = spec.model or cls.default_model(spec)
        folder = drafter_folder(spec)
        drafter = drafters.DrafterSpec.read(folder)
        spec.num_speculative_tokens = spec.num_speculative_tokens or drafter.num_drafts
        _check(spec, folder, drafter)
        # vLLM reads here which hidden states the target must return, numbered as in transformers.
        spec.draft_model_config = draft = copy.copy(spec.target_model_config)
        draft.hf_config = copy.copy(draft.hf_config)
        draft.hf_config.eagle_aux_hidden_state_layer_ids = [layer + 1 for layer in drafter.layer_ids]

    @property
    def uses_aux_hidden_states(self) -> bool:
        return True

    def hash_factors(self) -> list[Any]:
        return [self.spec_config.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids]


def drafter_folder(spec: Any) -> Path:
    """Returns the drafter's folder. vLLM names a revision even for a folder, which has none."""
    return drafters.find(spec.model, None if os.path.isdir(spec.model) else spec.revision)


def target_folder(target: Any) -> Path:
    return hub.resolve(target.model, "model", None if os.path.isdir(target.model) else target.revision)


def _check(spec: Any, folder: Path, drafter: drafters.DrafterSpec) -> None:
    target = spec.target_model_config
    sizes = (target.get_vocab_size(), target.get_hidden_size(), target.get_total_num_hidden_layers())
    drafters.check_sizes(folder, *sizes)
    if drafter.layer_ids[-1] == target.get_total_num_hidden_layers() - 1:
        raise InvalidArgument(
            "this drafter reads the last layer after the final norm, which vLLM's auxiliary hidden states do not "
            "include; use a drafter that reads only earlier layers"
        )
    if spec.num_speculative_tokens > drafter.num_drafts:
        raise InvalidArgument(f"this drafter proposes {drafter.num_drafts} tokens; lower num_speculative_tokens")
    if spec.enable_adaptive_verification and drafter.confidence_reads_markov is None:
        raise InvalidArgument("this drafter has no confidence head; leave out enable_adaptive_verification")
    if unknown := set(spec.speculator_options or {}) - {"kv_cache_bytes"}:
        raise InvalidArgument(f"{VLLM_METHOD} has the option kv_cache_bytes, and not {', '.join(sorted(unknown))}")
