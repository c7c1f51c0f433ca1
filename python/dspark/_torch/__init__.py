"""The torch runtime: any transformers causal LM as the target. Its modules import torch."""
