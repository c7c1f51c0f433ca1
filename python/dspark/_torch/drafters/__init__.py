"""Drafters that a target carries in its own checkpoint: an MTP head, or DeepSeek-V4's DSpark drafter."""

from typing import Literal

from dspark._torch.drafters import deepseek_v4, mtp_head
from dspark._torch.drafters.checkpoint import Checkpoint
from dspark._torch.drafters.deepseek_v4 import DeepseekV4Drafter
from dspark._torch.drafters.mtp import MtpDrafter
from dspark._torch.target import TorchTarget
from dspark.errors import InvalidArgument, Unsupported


def find(target: TorchTarget) -> Literal["mtp", "dspark"] | None:
    """Says which drafter the target's files hold, if it is one that we run. This reads no weights."""
    try:
        return _identify(target)[0]
    except InvalidArgument:
        return None


def load(target: TorchTarget, num_drafts: int | None = None) -> MtpDrafter | DeepseekV4Drafter:
    """Loads the drafter in the target's files. Where `find` returns None, this raises an error that says why."""
    kind, checkpoint = _identify(target)
    drafter_class = DeepseekV4Drafter if kind == "dspark" else MtpDrafter
    return drafter_class(target, checkpoint, num_drafts)


def _identify(target: TorchTarget) -> tuple[Literal["mtp", "dspark"], Checkpoint]:
    model_type = target.config.model_type
    if model_type.startswith("deepseek_v41"):
        raise Unsupported(
            "dspark cannot run DeepSeek-V4.1's drafter, whose features and head differ from V4's; use drafter='copy'"
        )
    if model_type != deepseek_v4.MODEL_TYPE and model_type not in mtp_head.LAYOUTS:
        raise Unsupported(
            f"dspark knows no MTP head for {model_type} models, only for "
            f"{', '.join(sorted([*mtp_head.LAYOUTS, deepseek_v4.MODEL_TYPE]))}; name another drafter, or use 'copy'"
        )
    if not type(target.config).__module__.startswith("transformers."):
        raise Unsupported(
            f"the head of a {model_type} model is built from transformers' own layers, and this model runs its "
            "folder's code; load it without trust_remote_code"
        )
    checkpoint = Checkpoint.of(target.runner.inner)
    if model_type == deepseek_v4.MODEL_TYPE:
        deepseek_v4.Settings.read(target.config, checkpoint)
        return "dspark", checkpoint
    checkpoint.require(mtp_head.layout_of(target.config).projection, "MTP head")
    return "mtp", checkpoint
