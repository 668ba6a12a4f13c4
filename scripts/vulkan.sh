# Sourced by scripts/test, which sets $tools. `provide_vulkan` finds or installs a driver that needs
# no GPU, the validation layer, glslang and spirv-val, and fails if it cannot.

has_vulkan() {
    compgen -G '/usr/share/vulkan/icd.d/lvp*.json' >/dev/null &&
        compgen -G '/usr/share/vulkan/explicit_layer.d/*validation.json' >/dev/null &&
        command -v glslangValidator >/dev/null && command -v spirv-val >/dev/null
}

# Only these few files go on the search paths, so that the rest cannot shadow the system's.
install_conda_vulkan() {
    local prefix=$tools/vulkan exposed=$tools/vulkan/exposed name
    if [[ ! -e $exposed/layer.json ]]; then
        command -v micromamba >/dev/null || return
        echo "Installing lavapipe and the Vulkan tools under .tox/" >&2
        micromamba create -q -y -p "$prefix" -c conda-forge \
            mesa-lavapipe libvulkan-loader vulkan-validation-layers glslang spirv-tools >&2 || return
        mkdir -p "$exposed"
        for name in lib/{libvulkan.so.1,libstdc++.so.6,libgcc_s.so.1} bin/{glslangValidator,spirv-val}; do
            ln -sf "$prefix/$name" "$exposed/"
        done
        sed "s|\"libVkLayer_khronos|\"$prefix/lib/libVkLayer_khronos|" \
            "$prefix"/share/vulkan/explicit_layer.d/*validation.json >"$exposed/layer.json"
    fi
    VK_DRIVER_FILES=$(echo "$prefix"/share/vulkan/icd.d/lvp*.json)
    export VK_DRIVER_FILES VK_LAYER_PATH=$exposed PATH=$exposed:$PATH
    export LD_LIBRARY_PATH=$exposed${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

install_debian_vulkan() {
    ((EUID == 0)) && command -v apt-get >/dev/null || return
    echo "Installing lavapipe and the Vulkan tools with apt" >&2
    apt-get update -qq >&2 && apt-get install -y -qq >&2 \
        mesa-vulkan-drivers libvulkan1 vulkan-validationlayers glslang-tools spirv-tools
}

provide_vulkan() {
    if [[ -e $tools/vulkan/exposed/layer.json ]] || ! has_vulkan; then
        install_conda_vulkan || install_debian_vulkan
    fi
}
