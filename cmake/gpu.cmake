# The CUDA and ROCm modules.
