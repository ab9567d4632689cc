"""Recognises the errors of a failed allocation."""

import torch

# The backends raise a plain RuntimeError with one of these in its message.
_MESSAGES = (
    "DefaultCPUAllocator: can't allocate memory",
    "DefaultCPUAllocator: not enough memory",
    "std::bad_alloc",
    "CUDA out of memory",
    "CUDA error: out of memory",
    "CUDA driver error: out of memory",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "Triton Error [CUDA]: out of memory",
    "CUBLAS_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_ALLOC_FAILED",
    "CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "CUFFT_ALLOC_FAILED",
    "CUSOLVER_STATUS_ALLOC_FAILED",
    "CUSPARSE_STATUS_ALLOC_FAILED",
    "HIP out of memory",
    "HIP error: out of memory",
    "hipErrorOutOfMemory",
    "HIPBLAS_STATUS_ALLOC_FAILED",
    "miopenStatusAllocFailed",
    "MPS backend out of memory",
    "Invalid buffer size",  # MPS, for one tensor above its limit
    "XPU out of memory",
    "UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` is a failed allocation, on any backend."""
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return True
    if not isinstance(error, RuntimeError):
        return False
    text = str(error)
    # Triton puts the code and the name of a HIP error between these two.
    from_triton = "Triton Error [HIP]" in text and "out of memory" in text
    # oneDNN names no cause. With "descriptor" after these words, it lacks the operation.
    from_onednn = text.partition("\n")[0] == "could not create a primitive"
    return from_triton or from_onednn or any(message in text for message in _MESSAGES)
