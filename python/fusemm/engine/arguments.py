"""A call's arguments as an operation's definition sees them, and the one place where its arrays lie."""

from collections.abc import Callable, Mapping
from typing import Any

from ..program.call import RUNTIME_FLOAT
from ..tensor_adapter.protocol import Device, TensorAdapter, adapter_for
from . import keys


class Placement:
    """The one library and device that a call's arrays share."""

    def __init__(self, label: Callable[[str], str] = str) -> None:
        self.adapter: TensorAdapter | None = None
        self.device: Device | None = None
        self._label = label
        self._adapter_from = ""
        self._device_from = ""

    def add(self, name: str, adapter: TensorAdapter | None, device: Device | None) -> None:
        """Raises if the array is of another library or on another device than those before it."""
        if adapter:
            self._add_adapter(self._label(name), adapter)
        if device:
            self._add_device(self._label(name), device)

    def _add_adapter(self, name: str, adapter: TensorAdapter) -> None:
        if self.adapter is None:
            self.adapter = adapter
            self._adapter_from = name
        elif adapter is not self.adapter:
            raise ValueError(
                f"{name} is a {adapter.name} array, but {self._adapter_from} is a {self.adapter.name} array"
            )

    def _add_device(self, name: str, device: Device) -> None:
        if self.device is None:
            if device.type not in ("cpu", "cuda", "meta"):
                raise ValueError(f"{name} must be on the CPU or a CUDA device, got {device}")
            self.device = device
            self._device_from = name
        elif device != self.device:
            wanted = "a CUDA tensor on" if self.device.type == "cuda" else "on"
            raise ValueError(f"{name} must be {wanted} {self.device}, as {self._device_from} is, but is on {device}")


def abstracted(value: Any) -> Any:
    """What a definition may see of an argument that is no array."""
    if keys.is_float(value):
        return RUNTIME_FLOAT
    return tuple(value) if isinstance(value, list) else value


def describe(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Placement]:
    """The arguments as a definition sees them. Every array passes its adapter's check here."""
    placement = Placement()
    described = {}
    for name, value in arguments.items():
        adapter = adapter_for(value)
        if adapter is None:
            described[name] = abstracted(value)
            continue
        adapter.check(name, value)
        described[name] = adapter.describe(value)
        placement.add(name, adapter, described[name].device)
    return described, placement
