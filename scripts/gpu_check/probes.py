"""Run as a script, with a probe's name. It prints what it found, or fails with the reason.

Each has a process of its own, since a driver may crash or hang.
"""

import sys

import hal


def cuda(is_rehearsal: bool) -> str:
    with hal.open("cuda") as device:
        from plughal_cuda.api import runtime

        major, minor = divmod(runtime.driverGetVersion() // 10, 100)
        size = f"{device.info.memory / 2**30:.0f} GiB"
        return f"{device.info.name}, {size}, with a driver for CUDA {major}.{minor}"


def vulkan(is_rehearsal: bool) -> str:
    with hal.open("vulkan") as device:
        from plughal_vulkan.api import lib, struct, text
        from plughal_vulkan.instance import adapters

        if device.info.software and not is_rehearsal:
            sys.exit(f"The best Vulkan device is {device.info.name}, which is no GPU.")
        adapter, driver = adapters()[0], struct("VkPhysicalDeviceDriverProperties")
        properties = struct("VkPhysicalDeviceProperties2", pNext=driver)
        lib.vkGetPhysicalDeviceProperties2(adapter.handle, properties)
        version = f"{text(driver.driverName)} {text(driver.driverInfo)}"
        return f"{adapter.name}, driver {version}, compute queues: {adapter.families[0][1]}"


def layer(is_rehearsal: bool) -> str:
    from plughal_vulkan.api import lib, listed, text

    for each in listed(lib.vkEnumerateInstanceLayerProperties, "VkLayerProperties"):
        if text(each.layerName) == "VK_LAYER_KHRONOS_validation":
            version = each.specVersion
            return f"{version >> 22}.{version >> 12 & 0x3FF}.{version & 0xFFF}"
    sys.exit("The Vulkan validation layer is not installed.")


if __name__ == "__main__":
    try:
        print({"cuda": cuda, "vulkan": vulkan, "layer": layer}[sys.argv[1]](sys.argv[2] == "True"))
    except hal.HalError as error:
        sys.exit(str(error))
