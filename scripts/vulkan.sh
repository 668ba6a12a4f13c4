# Sourced by scripts/test, which sets $tools. Each `provide_` function finds or installs a driver
# that needs no GPU, and fails if it cannot.

system_lavapipe() {
    compgen -G '/usr/share/vulkan/icd.d/lvp*.json'
}

has_vulkan() {
    system_lavapipe >/dev/null &&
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

install_with_apt() {
    ((EUID == 0)) && command -v apt-get >/dev/null || return
    echo "Installing $* with apt" >&2
    apt-get update -qq >&2 && apt-get install -y -qq --no-install-recommends "$@" >/dev/null
}

# The newest lavapipe to be had, with the validation layer, glslang and spirv-val.
provide_vulkan() {
    install_conda_vulkan || has_vulkan ||
        install_with_apt mesa-vulkan-drivers libvulkan1 vulkan-validationlayers glslang-tools spirv-tools
}

# The distribution's own lavapipe, which is the one that most users have.
provide_system_driver() {
    system_lavapipe >/dev/null || install_with_apt mesa-vulkan-drivers || return
    SYSTEM_LAVAPIPE=$(system_lavapipe | paste -sd:)
    export SYSTEM_LAVAPIPE
}
