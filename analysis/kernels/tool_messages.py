"""What the messages of ncu and nsys mean, and what to do about them."""

from __future__ import annotations

_KNOWN = {
    "ERR_NVGPUCTRPERM": (
        "ncu had no permission to read the GPU's performance counters (ERR_NVGPUCTRPERM). Run it "
        "as root, in Docker with --cap-add=SYS_ADMIN; or put `options nvidia "
        "NVreg_RestrictProfilingToAdminUsers=0` in a file in /etc/modprobe.d, rebuild the "
        "initramfs and reboot. See https://developer.nvidia.com/ERR_NVGPUCTRPERM"
    ),
    "driver resource was unavailable": (
        "ncu found a driver resource unavailable: another profiler, such as DCGM, holds the "
        "counters. Stop that one, or pause it with `dcgmi profile --pause`, and profile again."
    ),
    "does not contain CUDA kernel data": (
        "nsys recorded no CUDA kernels. Check that the steps run on a GPU, and that nsys is as "
        "new as the driver."
    ),
}


def tool_errors(messages: list[str]) -> list[str]:
    """Return ncu's errors, without those that only repeat the program's exit code."""
    errors = (message.partition("==ERROR==")[2].strip() for message in messages)
    return [error for error in errors if error and "returned an error code" not in error]


def explain(messages: list[str]) -> str | None:
    """Return why a file with these messages has no table, if they say."""
    text = "\n".join(messages)
    for sign, meaning in _KNOWN.items():
        if sign in text:
            return meaning
    if errors := tool_errors(messages):
        return f"ncu reported: {' '.join(errors[:3])} Fix that, and profile again."
    if "returned an error code" in text:
        return "the program failed under ncu. Fix it, and profile again."
    if "No kernels were profiled" in text:
        return "ncu profiled no kernels. Check that the steps run on a GPU, and ncu's filters."
    return None
