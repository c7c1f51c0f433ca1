"""Carrying a caller's context variables and PyTorch's thread-local settings over to the engine's thread."""

import contextvars
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

_AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


class _TorchState(NamedTuple):
    autocast: tuple[Any, ...]
    """The dtype for each of `_AUTOCAST_DEVICES`, or None where autocast is off."""
    is_inference_mode: bool
    is_grad_enabled: bool
    threads: int
    streams: tuple[Any, ...]
    """The current CUDA stream of the model's device, and then that of the current device."""

    @classmethod
    def capture(cls, device: str) -> "_TorchState | None":
        """Returns None if PyTorch is not in use. This never imports it."""
        torch = sys.modules.get("torch")
        # `compile` is among the last names that importing torch defines, which another thread may be doing now.
        if torch is None or not (hasattr(torch, "compile") and hasattr(torch, "get_autocast_dtype")):
            return None
        devices = (device if device.startswith("cuda") else None, None) if torch.cuda.is_initialized() else ()
        return cls(
            autocast=tuple(
                torch.get_autocast_dtype(each) if torch.is_autocast_enabled(each) else None
                for each in _AUTOCAST_DEVICES
            ),
            is_inference_mode=torch.is_inference_mode_enabled(),
            is_grad_enabled=torch.is_grad_enabled(),
            threads=torch.get_num_threads(),
            streams=tuple(map(torch.cuda.current_stream, devices)),
        )

    def apply(self, present: "_TorchState", undo: ExitStack) -> None:
        """Changes the settings of this thread that differ from `present`, until `undo` is closed."""
        torch = sys.modules["torch"]
        for device, wanted, found in zip(_AUTOCAST_DEVICES, self.autocast, present.autocast, strict=True):
            if wanted != found:
                undo.enter_context(torch.autocast(device, wanted or found, enabled=wanted is not None))
        if self.is_inference_mode != present.is_inference_mode:
            undo.enter_context(torch.inference_mode(self.is_inference_mode))
        undo.enter_context(torch.set_grad_enabled(self.is_grad_enabled))
        if self.threads != present.threads:
            # This is not undone, since changing it starts or ends threads.
            torch.set_num_threads(self.threads)
        for stream in self.streams if self.streams != present.streams else ():
            undo.enter_context(torch.cuda.stream(stream))


class CallerContext:
    """The state of the calling thread at one moment.

    `run` calls one of the caller's own callbacks in that state. The core puts a whole round in it with `with`, for the
    sake of the model and the schedule.
    """

    def __init__(self, device: str) -> None:
        self._device = device
        self._variables = contextvars.copy_context()
        self._torch = _TorchState.capture(device)

    @property
    def batch_key(self) -> int:
        """Callers share a pass of a PyTorch model only if this is equal, since these settings change its tensors."""
        state = self._torch
        if state is None or not (state.is_inference_mode or any(state.autocast)):
            return 0
        return hash((state.autocast, state.is_inference_mode)) % 2**64

    def run(self, callback: Callable[..., Any], *args: Any) -> Any:
        with self._torch_settings():
            return self._variables.run(callback, *args)

    def __enter__(self) -> None:
        with ExitStack() as undo:
            undo.enter_context(self._torch_settings())
            for variable, value in self._variables.items():
                undo.callback(variable.reset, variable.set(value))
            self._undo = undo.pop_all()

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @contextmanager
    def _torch_settings(self) -> Iterator[None]:
        with ExitStack() as undo:
            present = _TorchState.capture(self._device) if self._torch else None
            if self._torch and present and present != self._torch:
                self._torch.apply(present, undo)
            yield
