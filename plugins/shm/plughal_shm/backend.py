"""The backend class that the entry point names."""

from hal.plugin import Backend
from plughal_shm.boards import BoardHooks
from plughal_shm.channel import ChannelHooks
from plughal_shm.device import DeviceHooks
from plughal_shm.exchange import ExchangeHooks
from plughal_shm.store import StoreHooks

_COMPANIONS: dict[str, dict[str, object]] = {
    "hal_attach": {"hal_mark": None, "hal_watch": None},
    "hal_import": {"hal_import_private": None, "exports_outlive": False},
}


class ShmBackend(DeviceHooks, ExchangeHooks, ChannelHooks, StoreHooks, BoardHooks, Backend):
    api_version = 1
    is_host = True
    kernel_forms = ("python",)
    slang_target = "cpp"
    exports_outlive = True

    def __init_subclass__(cls) -> None:
        """If a subclass replaces a hook but not its companions, turn those companions off."""
        super().__init_subclass__()
        for hook, companions in _COMPANIONS.items():
            for name, absent in companions.items():
                nearest = next(vars(c) for c in cls.__mro__ if vars(c).keys() & {hook, name})
                if name not in nearest:
                    setattr(cls, name, absent)
