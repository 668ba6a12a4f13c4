"""CUDA's status codes as plughal's errors, each with its remedy."""

from hal.errors import BackendUnavailableError, DeviceLostError, HalError, OutOfMemoryError

# The runtime and the driver number these alike.
_OUT_OF_MEMORY = 2
NOT_READY, _CAPTURE_INVALIDATED = 600, 901
_NVRTC_OUT_OF_MEMORY, _NVRTC_LACKS_BUILTINS = 1, 7
#: After any of these, every call on the context fails. No call of ours causes 918, a failed
#: recapture, so we meet it only if it has stuck.
_STICKY = frozenset((214, 220, 226, 700, 702, 709, 710, *range(714, 720), 721, 810, 911, 918))

INSTALL = (
    'In a clone of plughal, run pip install "./plugins/cuda[cuda13]", or [cuda12] for a driver '
    "before 580 or a GPU before Turing."
)
FORKED = (
    "CUDA was started before this process was forked, and does not survive that. Start processes "
    "with hal.spawn(), or with multiprocessing's 'spawn' method."
)
_NO_DRIVER = (
    "No NVIDIA driver was found. Install it, and check that nvidia-smi runs; in Docker, pass "
    "--gpus all."
)
_MISMATCH = (
    "NVIDIA's kernel module and its libraries are of different versions. Reboot if the driver has "
    "just been updated, and otherwise reinstall it."
)
_REASONS = {
    3: f"CUDA could not start. Most often, {FORKED}",
    34: "CUDA loaded a stub of the driver. Take the `stubs` folder off LD_LIBRARY_PATH.",
    46: "The GPU is busy, or in exclusive use by another process. See nvidia-smi.",
    100: "The NVIDIA driver finds no GPU. See nvidia-smi, and check CUDA_VISIBLE_DEVICES.",
    803: _MISMATCH,
    804: _MISMATCH,
}


class CallError(HalError):
    """A call failed, and left the device usable."""


def explain(status: int, text: str, action: str, index: int) -> HalError:
    """`action` completes "Could not ...", and `text` is CUDA's own."""
    if status in _STICKY:
        return DeviceLostError(
            f"cuda:{index} has failed ({text}), most often because a kernel went out of bounds. "
            "CUDA cannot use it again in this process: start another. compute-sanitizer finds "
            "such a kernel."
        )
    if status == _OUT_OF_MEMORY:
        return OutOfMemoryError(f"cuda:{index} has no memory to {action}. Free some tensors.")
    if status in _REASONS:
        return BackendUnavailableError(f"{_REASONS[status]} ({text})")
    if status == _CAPTURE_INVALIDATED:
        return CallError(
            f"A capture on cuda:{index} was ruined ({text}), most often because another library "
            "waited for the whole GPU meanwhile. Capture again, while no other thread does that."
        )
    return CallError(f"Could not {action} on cuda:{index}: {text}.")


def explain_compiler(status: int, log: str) -> Exception:
    if status == _NVRTC_OUT_OF_MEMORY:
        return OutOfMemoryError(f"The host has no memory for NVRTC to compile a kernel: {log}")
    if status == _NVRTC_LACKS_BUILTINS:
        return BackendUnavailableError(f"A part of NVRTC did not load: {log}\n{INSTALL}")
    return ValueError(f"The CUDA kernel does not compile:\n{log}")


def cannot_start(status: int, text: str) -> BackendUnavailableError:
    reason = _REASONS.get(status, "CUDA could not start. Check that nvidia-smi runs.")
    return BackendUnavailableError(f"{reason} ({text})")


def check_versions(driver: int, build: int) -> None:
    """Both are written as 1000 * major + 10 * minor. The driver's is 0 if there is none."""
    if not driver:
        raise BackendUnavailableError(_NO_DRIVER)
    if driver // 1000 < build // 1000:
        other = ", or replace CuPy with the one that the extra `cuda12` brings" * (driver >= 12000)
        raise BackendUnavailableError(
            f"This CuPy is built for CUDA {build // 1000}, but the NVIDIA driver supports only "
            f"{driver // 1000}.{driver % 1000 // 10}. Update the driver{other}."
        )
