// Warp, atomic and cache operations that the MoE kernels need from both vendors.
#include "quantize_math.h"

#ifdef __CUDACC_RTC__

DEVICE u32 add_to_shared_counter(u32* counter) { return atomicAdd(counter, 1); }
DEVICE u32 shuffle_from_lane(u32 value, int lane) { return __shfl_sync(~0u, value, lane); }

// Bypasses L1. A load before wait_for_prior_grid needs that, because L1 may hold lines from an earlier call.
template <class T>
DEVICE T load_from_l2(const T* address) { return __ldcg(address); }

// `address` and `byte_count` are multiples of 16.
DEVICE void prefetch_to_l2(const void* address, u32 byte_count) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(byte_count));
}

#else

DEVICE u32 add_to_shared_counter(u32* counter) { return __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED); }
DEVICE u32 shuffle_from_lane(u32 value, int lane) { return __builtin_amdgcn_ds_bpermute(lane * 4, value); }

template <class T>
DEVICE T load_from_l2(const T* address) { return *address; }

DEVICE void prefetch_to_l2(const void*, u32) {}  // gfx9 has no prefetch instruction

#endif
