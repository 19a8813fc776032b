#pragma once

/// Marks arithmetic that kernels and host code share, in headers that g++ compiles too.
#ifdef __CUDACC__
#define HEDDLE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define HEDDLE_HOST_DEVICE inline
#endif
