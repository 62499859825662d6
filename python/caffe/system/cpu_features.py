"""CPU capabilities, which PyTorch reports through private functions. If a function is absent, the result is False."""

import torch


def has_cpu_feature(name: str) -> bool:
    """Return whether the CPU has the instruction set `name`: "avx2", "avx512_bf16" or "amx_tile"."""
    return getattr(torch.cpu, f"_is_{name}_supported", lambda: False)()


def has_onednn_bfloat16() -> bool:
    """Return whether oneDNN supports bfloat16 kernels on this CPU. ONEDNN_MAX_CPU_ISA can disable them."""
    return getattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False)()
