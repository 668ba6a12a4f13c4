"""The device features that kernels may use, and the SPIR-V that each one allows."""

from typing import Any

from plughal_vulkan.api import NULL, lib, struct
from plughal_vulkan.instance import Adapter

COOPERATIVE_MATRIX = 6022
#: SPIR-V's capabilities, and the feature that each needs.
_FEATURES = {
    9: "shaderFloat16",
    10: "shaderFloat64",
    11: "shaderInt64",
    12: "shaderBufferInt64Atomics",
    22: "shaderInt16",
    39: "shaderInt8",
    4428: "workgroupMemoryExplicitLayout",
    4429: "workgroupMemoryExplicitLayout8BitAccess",
    4430: "workgroupMemoryExplicitLayout16BitAccess",
    4433: "storageBuffer16BitAccess",
    4434: "uniformAndStorageBuffer16BitAccess",
    4435: "storagePushConstant16",
    4441: "variablePointersStorageBuffer",
    4442: "variablePointers",
    4448: "storageBuffer8BitAccess",
    4449: "uniformAndStorageBuffer8BitAccess",
    4450: "storagePushConstant8",
    5345: "vulkanMemoryModel",
    5346: "vulkanMemoryModelDeviceScope",
    5347: "bufferDeviceAddress",
    **dict.fromkeys((6016, 6017, 6018, 6019), "shaderIntegerDotProduct"),
    COOPERATIVE_MATRIX: "cooperativeMatrix",
    6033: "shaderBufferFloat32AtomicAdd",
}
_ALSO = (
    "timelineSemaphore",
    "scalarBlockLayout",
    "uniformBufferStandardLayout",
    "maintenance4",  # for a workgroup's size that is given by constants' ids
    "computeFullSubgroups",  # which cooperative matrices need, before SPIR-V 1.6
    "nullDescriptor",
    "shaderSharedFloat32AtomicAdd",
    "shaderSharedInt64Atomics",
    "shaderSubgroupExtendedTypes",
    # With these, a kernel that runs past the end of a tensor harms nothing.
    "robustBufferAccess",
    "robustBufferAccess2",
)
#: What `Device.features` calls some of them.
_NAMES = {
    "bufferDeviceAddress": "addresses",
    "cooperativeMatrix": "cooperative_matrix",
    "shaderBufferFloat32AtomicAdd": "atomic_float_add",
    "shaderBufferInt64Atomics": "atomic_int64",
    "shaderFloat16": "float16",
    "shaderFloat64": "float64",
    "shaderInt8": "int8",
    "shaderInt16": "int16",
    "shaderInt64": "int64",
    "shaderIntegerDotProduct": "integer_dot_product",
}
_MATRIX, _SHADER = 0, 1
#: The subgroup capabilities, in the order of VkSubgroupFeatureFlagBits.
_SUBGROUP = range(61, 69)
#: The SPIR-V extensions that Vulkan 1.2 takes without one of its own.
_SPIRV_EXTENSIONS = (
    "SPV_KHR_16bit_storage",
    "SPV_KHR_8bit_storage",
    "SPV_KHR_no_integer_wrap_decoration",
    "SPV_KHR_physical_storage_buffer",
    "SPV_KHR_storage_buffer_storage_class",
    "SPV_KHR_variable_pointers",
    "SPV_KHR_vulkan_memory_model",
)
#: Device extensions, each with the struct of its features and the SPIR-V extension that it allows.
_EXTENSIONS = {
    "VK_KHR_external_memory_fd": (None, None),
    "VK_EXT_external_memory_host": (None, None),
    # Without one of these, a clock may start again between two submissions.
    "VK_EXT_calibrated_timestamps": (None, None),
    "VK_KHR_calibrated_timestamps": (None, None),
    "VK_EXT_subgroup_size_control": ("VkPhysicalDeviceSubgroupSizeControlFeatures", None),
    "VK_EXT_robustness2": ("VkPhysicalDeviceRobustness2FeaturesEXT", None),
    "VK_EXT_shader_atomic_float": (
        "VkPhysicalDeviceShaderAtomicFloatFeaturesEXT",
        "SPV_EXT_shader_atomic_float_add",
    ),
    "VK_KHR_cooperative_matrix": (
        "VkPhysicalDeviceCooperativeMatrixFeaturesKHR",
        "SPV_KHR_cooperative_matrix",
    ),
    "VK_KHR_maintenance4": ("VkPhysicalDeviceMaintenance4Features", None),
    "VK_KHR_shader_integer_dot_product": (
        "VkPhysicalDeviceShaderIntegerDotProductFeatures",
        "SPV_KHR_integer_dot_product",
    ),
    "VK_KHR_shader_non_semantic_info": (None, "SPV_KHR_non_semantic_info"),
    "VK_KHR_workgroup_memory_explicit_layout": (
        "VkPhysicalDeviceWorkgroupMemoryExplicitLayoutFeaturesKHR",
        "SPV_KHR_workgroup_memory_explicit_layout",
    ),
}


class Features:
    """All of the above that a device has."""

    def __init__(self, adapter: Adapter) -> None:
        self.extensions = [name for name in _EXTENSIONS if name in adapter.extensions]
        offered = _chain(self.extensions)
        lib.vkGetPhysicalDeviceFeatures2(adapter.handle, offered[0])
        wanted = _chain(self.extensions)
        #: For the pNext of VkDeviceCreateInfo.
        self.chain = wanted[0]
        self.enabled = set()
        for source, target in zip(offered[1:], wanted[1:]):
            for name in (*_FEATURES.values(), *_ALSO):
                if getattr(source, name, False):
                    setattr(target, name, True)
                    self.enabled.add(name)
        if "computeFullSubgroups" not in self.enabled:
            self.enabled.discard("cooperativeMatrix")
        operations = adapter.more.subgroupSupportedOperations
        self._capabilities = {
            _MATRIX,
            _SHADER,
            *(capability for capability, name in _FEATURES.items() if name in self.enabled),
            *(capability for bit, capability in enumerate(_SUBGROUP) if operations >> bit & 1),
        }
        self.names = frozenset(_NAMES[name] for name in self.enabled if name in _NAMES).union(
            ("barriers", "indirect_launch", "uniform_blocks"),
            ["subgroups"] * self._capabilities.issuperset(_SUBGROUP[:5]),
        )
        self._spirv_extensions: set[str | None] = set(_SPIRV_EXTENSIONS)
        self._spirv_extensions.update(_EXTENSIONS[name][1] for name in self.extensions)

    def lacking(self, capabilities: frozenset[int], extensions: frozenset[str]) -> list[str]:
        names = dict.fromkeys(
            _FEATURES.get(capability, f"SPIR-V capability {capability}")
            for capability in sorted(capabilities - self._capabilities)
        )
        return [*names, *sorted(extensions - self._spirv_extensions)]


def _chain(extensions: list[str]) -> list[Any]:
    """The head of a chain of feature structs, and then each set of features in it."""
    names = ["VkPhysicalDeviceVulkan11Features", "VkPhysicalDeviceVulkan12Features"]
    links: list[Any] = []
    for name in (*names, *filter(None, (_EXTENSIONS[each][0] for each in extensions))):
        links.append(struct(name, pNext=links[-1] if links else NULL))
    head = struct("VkPhysicalDeviceFeatures2", pNext=links[-1])
    return [head, head.features, *links]
