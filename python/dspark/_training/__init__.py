"""Training a drafter, in PyTorch. The modules that import torch are loaded only when `train` is called."""
