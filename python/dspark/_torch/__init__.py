"""The torch runtime: any transformers causal LM as the target. Importing this imports torch."""

from dspark._torch.description import Description
from dspark._torch.loading import adopt, load_pretrained

__all__ = ["Description", "adopt", "load_pretrained"]
