"""The hook specs: the contract between the core and a backend, in one file for each role."""

from hal.plugin.specs import channel, device, store

API_VERSION = 1

HOOK_SETS = (*device.SETS, *channel.SETS, *store.SETS)
OPTIONAL_HOOKS = (*device.OPTIONAL, *channel.OPTIONAL)
#: What a backend may supply in place of the default host backend, and the hooks that go with each.
HOST_ROLES = {"channels": (*channel.SETS[0], *channel.OPTIONAL), "store": store.SETS[0]}


class HookSpecs(device.DeviceSpecs, channel.ChannelSpecs, store.StoreSpecs):
    """Every hook, with its contract: those of a device, of a channel and of a store."""
