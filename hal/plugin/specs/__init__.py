"""The hook specs: the contract between the core and a backend, in one file for each role."""

from hal.plugin.specs import board, channel, device, store

API_VERSION = 1

HOOK_SETS = (*device.SETS, *channel.SETS, *store.SETS, *board.SETS)
OPTIONAL_HOOKS = (*device.OPTIONAL, *channel.OPTIONAL, *store.OPTIONAL, *board.OPTIONAL)
#: What a backend may supply in place of the default host backend, and the hooks that go with each.
HOST_ROLES = {
    "channels": (*channel.SETS[0], *channel.OPTIONAL),
    "store": (*store.SETS[0], *store.OPTIONAL),
}


class HookSpecs(device.DeviceSpecs, channel.ChannelSpecs, store.StoreSpecs, board.BoardSpecs):
    """Every hook, with its contract: those of a device, a channel, a store and a board."""
