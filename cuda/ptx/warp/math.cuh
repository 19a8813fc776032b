#pragma once

// Every architecture uses this scalar arithmetic and these warp reductions.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define HEDDLE_DEVICE __device__ __forceinline__

namespace heddle::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;
inline constexpr float kInfinity = INFINITY;
inline constexpr float kLog2E = 1.4426950408889634F;

HEDDLE_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
HEDDLE_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
HEDDLE_DEVICE int lane_index() { return thread_index() % kWarpSize; }

/// The shuffle tells the compiler that the value is the same in every lane, so that it can use a uniform register.
HEDDLE_DEVICE int warp_index() { return __shfl_sync(kAllLanes, thread_index() / kWarpSize, 0); }

HEDDLE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/// With programmatic dependent launch (PDL), a kernel's blocks start while the kernel before it ends, which saves
/// microseconds between them. This waits for that kernel's results, and lets the next kernel start.
HEDDLE_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

HEDDLE_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HEDDLE_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }

HEDDLE_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Rounds two values to the 16-bit type T, `low` at the lower address.
template <typename T>
HEDDLE_DEVICE uint32_t pack_pair(float low, float high) {
  uint32_t pair = 0;
  if constexpr (std::is_same_v<T, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <typename T>
HEDDLE_DEVICE float2 unpack_pair(uint32_t pair) {
  if constexpr (std::is_same_v<T, __half>) return __half22float2(reinterpret_cast<const __half2&>(pair));
  return {__uint_as_float(pair << 16U), __uint_as_float(pair & 0xFFFF0000U)};
}

/// Gives each lane the sum over its aligned group of `lanes` lanes, which is a power of two.
HEDDLE_DEVICE float sum_over_lanes(float x, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

/// Gives each lane the sum over itself and the lanes below it.
HEDDLE_DEVICE int running_sum_over_lanes(int x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    // The shuffle's predicate says whether there is a lane that far below.
    asm volatile("{.reg .pred p; .reg .s32 y; shfl.sync.up.b32 y|p, %0, %1, 0, -1; @p add.s32 %0, %0, y;}"
                 : "+r"(x)
                 : "r"(distance));
  }
  return x;
}

HEDDLE_DEVICE float max_over_lanes(float x, int lanes) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    if (distance < lanes) x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

/// Neighbouring elements that move in one load or store.
template <typename T, int kSize>
struct alignas(sizeof(T) * kSize) Vector {
  T values[kSize];
};

/// Reads a Vector as words. Copied as a struct, it may be read an element at a time.
template <typename T, int kSize>
HEDDLE_DEVICE Vector<T, kSize> load_vector(const T* source) {
  constexpr int kBytes = sizeof(T) * kSize;
  using Bits = std::conditional_t<kBytes % 4 == 0, Vector<uint32_t, (kBytes + 3) / 4>, Vector<T, kSize>>;
  const Bits bits = *reinterpret_cast<const Bits*>(source);
  Vector<T, kSize> vector;
  memcpy(static_cast<void*>(&vector), &bits, kBytes);
  return vector;
}

/// Returns an L2 cache policy for data that is read once or twice, so that it pushes nothing else out.
HEDDLE_DEVICE uint64_t evict_first() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

HEDDLE_DEVICE uint64_t evict_normal() {
  uint64_t policy = 0;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

/// Reads 16 bytes of global memory, and has the cache fetch the 256 around them.
template <typename T>
HEDDLE_DEVICE Vector<T, 16 / sizeof(T)> load_with_neighbours(const T* source) {
  uint4 bits;
  asm volatile("ld.global.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w)
               : "l"(source));
  Vector<T, 16 / sizeof(T)> vector;
  memcpy(static_cast<void*>(&vector), &bits, sizeof(bits));
  return vector;
}

template <typename To, typename From, int kSize>
HEDDLE_DEVICE Vector<To, kSize> convert(const Vector<From, kSize>& from) {
  Vector<To, kSize> to;
  for (int i = 0; i < kSize; ++i) to.values[i] = static_cast<To>(from.values[i]);
  return to;
}

/// Reads the elements from `index` of an array of T, which must be aligned as a Vector.
template <typename T, int kSize>
HEDDLE_DEVICE Vector<float, kSize> load_floats(const void* array, int64_t index) {
  return convert<float>(load_vector<T, kSize>(static_cast<const T*>(array) + index));
}

template <typename T, int kSize>
HEDDLE_DEVICE void store_floats(void* array, int64_t index, const Vector<float, kSize>& floats) {
  *reinterpret_cast<Vector<T, kSize>*>(static_cast<T*>(array) + index) = convert<T>(floats);
}

}  // namespace heddle::cuda
