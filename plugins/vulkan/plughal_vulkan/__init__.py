"""The Vulkan backend: any GPU with a Vulkan 1.2 driver."""

from plughal_vulkan.backend import VulkanBackend

__all__ = ["VulkanBackend"]
