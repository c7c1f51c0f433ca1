"""The Python functions that the extension calls. It imports none of our modules but `errors`, so they are handed in."""

from dspark import _core
from dspark._generation import params
from dspark._loading import cuda, devices, drafters


def install() -> None:
    """Gives the extension its hooks. The package calls this once, when it is imported."""
    _core.install_hooks(
        split_params=params.for_stages,
        load_network=drafters.load_network,
        open_device=devices.open_for_stage,
        prepare_cuda=cuda.prepare,
        current_stream=cuda.current_stream,
        empty_torch_tensor=cuda.empty,
    )
