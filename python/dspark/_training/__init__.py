"""Training a drafter, in PyTorch. Nothing outside this package imports it until `train` is called."""
