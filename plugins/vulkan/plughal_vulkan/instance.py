"""The process's Vulkan instance, and the physical devices that it finds."""

import functools
import logging
import os
from typing import Any

from hal.errors import BackendUnavailableError, HalError
from plughal_vulkan.api import INSTALL, NULL, create, ffi, lib, listed, strings, struct, text, vk
from plughal_vulkan.memory_types import MemoryType
from plughal_vulkan.settings import is_on

_VERSION = vk.VK_MAKE_VERSION(1, 2, 0)
_LAYER = "VK_LAYER_KHRONOS_validation"
_PREFERENCE = (
    vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_VIRTUAL_GPU,
    vk.VK_PHYSICAL_DEVICE_TYPE_OTHER,
    vk.VK_PHYSICAL_DEVICE_TYPE_CPU,
)
_log = logging.getLogger("hal.vulkan")


class Adapter:
    """A physical device that has Vulkan 1.2, and what it reports."""

    def __init__(self, instance: Any, handle: Any, is_validated: bool) -> None:
        self.instance, self.handle, self.is_validated = instance, handle, is_validated
        extensions = listed(
            lib.vkEnumerateDeviceExtensionProperties, "VkExtensionProperties", handle, NULL
        )
        self.extensions = {text(extension.extensionName) for extension in extensions}
        host = struct("VkPhysicalDeviceExternalMemoryHostPropertiesEXT")
        has_host = "VK_EXT_external_memory_host" in self.extensions
        self.more = struct("VkPhysicalDeviceVulkan11Properties", pNext=host if has_host else NULL)
        self._properties = struct("VkPhysicalDeviceProperties2", pNext=self.more)
        lib.vkGetPhysicalDeviceProperties2(handle, self._properties)
        properties = self._properties.properties
        self.name = text(properties.deviceName)
        self.rank = _PREFERENCE.index(properties.deviceType)
        self.is_discrete = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU
        self.is_software = properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.limits = properties.limits
        #: 0 if host memory cannot be imported.
        self.host_alignment: int = host.minImportedHostPointerAlignment
        #: A compiled pipeline is good only where this is the same.
        self.compiler = self.name, properties.driverVersion, bytes(properties.pipelineCacheUUID)
        #: Memory passes only between devices for which this is the same.
        self.identity = bytes(self.more.deviceUUID) + bytes(self.more.driverUUID)

        memory = ffi.new("VkPhysicalDeviceMemoryProperties *")
        lib.vkGetPhysicalDeviceMemoryProperties(handle, memory)
        self.memory_types = [
            MemoryType(index, each.propertyFlags, memory.memoryHeaps[each.heapIndex].size)
            for index, each in enumerate(memory.memoryTypes[0 : memory.memoryTypeCount])
        ]
        families = listed(
            lib.vkGetPhysicalDeviceQueueFamilyProperties, "VkQueueFamilyProperties", handle
        )
        #: The index and queue count of each family that computes. Those that also draw come last.
        self.families = [
            (index, family.queueCount)
            for index, family in sorted(
                enumerate(families), key=lambda pair: pair[1].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT
            )
            if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT
        ]
        self.timestamp_bits = (
            families[self.families[0][0]].timestampValidBits if self.families else 0
        )


def adapters() -> list[Adapter]:
    """The devices that can be used, best first."""
    return _adapters(is_on("HAL_VULKAN_VALIDATION"), os.getpid())


@functools.cache
def _adapters(validated: bool, pid: int) -> list[Adapter]:
    """An instance is slow to make, so one lasts for as long as its process."""
    try:
        instance = _validated_instance() if validated else _instance()
        handles = listed(lib.vkEnumeratePhysicalDevices, "VkPhysicalDevice", instance)
    except BackendUnavailableError:
        raise
    except HalError as error:
        raise BackendUnavailableError(f"no Vulkan driver works here. {error} {INSTALL}") from None
    found, too_old = [], []
    for handle in handles:
        properties = ffi.new("VkPhysicalDeviceProperties *")
        lib.vkGetPhysicalDeviceProperties(handle, properties)
        is_recent = properties.apiVersion >= _VERSION
        if is_recent and (adapter := Adapter(instance, handle, validated)).families:
            found.append(adapter)
        else:
            too_old.append(text(properties.deviceName))
    if not found:
        seen = f" (found: {', '.join(too_old)})" if too_old else ""
        raise BackendUnavailableError(f"no device has Vulkan 1.2 with compute{seen}. {INSTALL}")
    return sorted(found, key=lambda adapter: adapter.rank)


def _instance(**fields: Any) -> Any:
    name = ffi.new("char[]", b"plughal")
    application = struct("VkApplicationInfo", pEngineName=name, apiVersion=_VERSION)
    info = struct("VkInstanceCreateInfo", pApplicationInfo=application, **fields)
    return create(lib.vkCreateInstance, "VkInstance", info)


def _validated_instance() -> Any:
    layers = listed(lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties")
    if _LAYER not in [text(layer.layerName) for layer in layers]:
        raise BackendUnavailableError(
            f"HAL_VULKAN_VALIDATION is on, but {_LAYER} is not installed. "
            "Install it (vulkan-validationlayers on Debian and Ubuntu), or unset that."
        )
    # Without this, newer layers overlook what shaders read and write.
    os.environ.setdefault("VK_KHRONOS_VALIDATION_SYNCVAL_SHADER_ACCESSES_HEURISTIC", "true")
    synchronization = vk.VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
    instance = _instance(
        pNext=struct(
            "VkValidationFeaturesEXT",
            enabledValidationFeatureCount=1,
            pEnabledValidationFeatures=ffi.new("VkValidationFeatureEnableEXT *", synchronization),
        ),
        enabledLayerCount=1,
        ppEnabledLayerNames=strings([_LAYER]),
        enabledExtensionCount=2,
        ppEnabledExtensionNames=strings(["VK_EXT_debug_utils", "VK_EXT_validation_features"]),
    )
    info = struct(
        "VkDebugUtilsMessengerCreateInfoEXT",
        messageSeverity=vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        messageType=vk.VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT
        | vk.VK_DEBUG_UTILS_MESSAGE_TYPE_PERFORMANCE_BIT_EXT,
        pfnUserCallback=_reporter(),
    )
    name = "vkCreateDebugUtilsMessengerEXT"
    function = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance, name.encode()))
    create(function, "VkDebugUtilsMessengerEXT", instance, info)
    return instance


@functools.cache
def _reporter() -> Any:
    def report(severity: int, kinds: int, data: Any, user_data: Any) -> int:
        _log.error("%s", text(data.pMessage))
        return 0

    return ffi.callback("PFN_vkDebugUtilsMessengerCallbackEXT", report)
