"""The backend class that the entry point names."""

from hal.plugin import Backend
from plughal_shm.boards import BoardHooks
from plughal_shm.channel import ChannelHooks
from plughal_shm.device import DeviceHooks
from plughal_shm.exchange import ExchangeHooks
from plughal_shm.store import StoreHooks


class ShmBackend(DeviceHooks, ExchangeHooks, ChannelHooks, StoreHooks, BoardHooks, Backend):
    api_version = 1
    is_host = True
    kernel_forms = ("python",)
    slang_target = "cpp"
