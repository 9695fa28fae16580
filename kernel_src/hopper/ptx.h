// PTX wrappers for Hopper's mbarriers, clusters, cp.async and TMA.
#include "portable.h"

constexpr u32 ALL_LANES = 0xffffffff;

struct alignas(128) TensorMap {
  u8 opaque[128];
};

DEVICE int get_lane_index() { return threadIdx.x % 32; }
DEVICE u32 get_shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The compiler keeps a value in a uniform register only if it can prove that the value is warp-uniform.
DEVICE int make_warp_uniform(int value) { return __shfl_sync(ALL_LANES, value, 0); }

// True in one lane of a converged warp, the same one each time.
DEVICE bool elect_one_sync() {
  u32 is_elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(is_elected));
  return is_elected;
}

template <int COUNT>
DEVICE void increase_register_limit() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
DEVICE void decrease_register_limit() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

// Unlike __syncthreads, each warp may use it from a different call site.
template <int INDEX, int THREAD_COUNT>
struct NamedBarrier {
  static DEVICE void sync() { asm volatile("barrier.sync %0, %1;" ::"n"(INDEX), "n"(THREAD_COUNT) : "memory"); }
  static DEVICE void arrive() { asm volatile("barrier.arrive %0, %1;" ::"n"(INDEX), "n"(THREAD_COUNT) : "memory"); }
};

// Clusters

DEVICE u32 get_cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Maps a shared memory address to the same offset in the distributed shared memory of CTA `rank`.
DEVICE u32 map_to_cta(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// The arrive is relaxed, so it orders no writes and does not wait for outstanding stores.
DEVICE void sync_cluster() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

// Stores to another CTA's shared memory, and completes as many transaction bytes on `mbarrier` in that CTA.
DEVICE void store_to_cluster_async(u32 address, u32 mbarrier, float4 v) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
               ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(mbarrier) : "memory");
}

DEVICE void reduce_max_to_cluster_async(u32 address, u32 mbarrier, u32 value) {
  asm volatile("red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.max.u32 [%0], %1, [%2];"
               ::"r"(address), "r"(value), "r"(mbarrier) : "memory");
}

// mbarriers

struct Mbarrier {
  u64 state;

  DEVICE void init(int arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 ::"r"(get_shared_address(this)), "r"(arrival_count) : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(get_shared_address(this)) : "memory");
  }

  DEVICE void arrive_and_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(get_shared_address(this)), "r"(bytes) : "memory");
  }

  // The phase completes only after this thread's earlier `cp_async` copies have.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(get_shared_address(this)) : "memory");
    arrive();
  }

  // The same, as one asynchronous arrival: cheaper, but it does not order this thread's ordinary stores.
  DEVICE void arrive_on_cp_async_completion() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(get_shared_address(this)) : "memory");
  }

  DEVICE void wait(u32 phase) {
    asm volatile("{ .reg .pred p; RETRY: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra RETRY; }"
                 ::"r"(get_shared_address(this)), "r"(phase) : "memory");
  }
};

template <int COUNT>
DEVICE void init_array(Mbarrier (&mbarriers)[COUNT], int arrival_count) {
#pragma unroll
  for (Mbarrier& mbarrier : mbarriers) mbarrier.init(arrival_count);
}

DEVICE void arrive_on_cluster_mbarrier(u32 mbarrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(mbarrier) : "memory");
}

DEVICE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Stage index and phase bit of a circular pipeline. Consumers wait on `phase`. Producers wait on `phase ^ 1`, which
// returns immediately in the first pass.
template <int STAGE_COUNT>
struct PipelineState {
  u32 index = 0, phase = 0;

  DEVICE void advance() {
    if (++index == STAGE_COUNT) index = 0, phase ^= 1;
  }
};

// cp.async, TMA and stores

constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12f0000000000000;  // `createpolicy` encodings

// Copies `source_bytes` bytes, and zero-fills the rest of the COUNT floats.
template <int COUNT>
DEVICE void cp_async(u32 destination, const float* source, int source_bytes = 4 * COUNT) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
               ::"r"(destination), "l"(source), "n"(4 * COUNT), "r"(source_bytes) : "memory");
}

// Copies one scale to shared memory as fp32. cp.async cannot convert, so a narrow scale passes through a register.
DEVICE void copy_scale(float* destination, const void* source, int type) {
  if (type == FLOAT32) cp_async<1>(get_shared_address(destination), static_cast<const float*>(source));
  else *destination = load_scale(source, 0, type);
}

// Copies 16 bytes without allocating in L1, or zero-fills them if `source_bytes` is 0.
DEVICE void cp_async_vector(u32 destination, const void* source, int source_bytes = 16) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(destination), "l"(source), "r"(source_bytes) : "memory");
}

// One instruction, where the compiler emits five.
DEVICE const float* offset_pointer(const float* pointer, u32 step_count, u32 step_bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(step_bytes), "r"(step_count));
  return pointer;
}

DEVICE void prefetch_l2_line(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }
DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

DEVICE void tma_prefetch(const TensorMap& map, int column, int row, int group, u64 policy) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global.L2::cache_hint [%0, {%1, %2, %3}], %4;"
               ::"l"(&map), "r"(column), "r"(row), "r"(group), "l"(policy));
}

DEVICE void tma_load(void* destination, Mbarrier& full, const TensorMap& map, int column, int row, int group,
                     u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1, {%2, %3, %4}], [%5], %6;"
               ::"r"(get_shared_address(destination)), "l"(&map), "r"(column), "r"(row), "r"(group),
               "r"(get_shared_address(&full)), "l"(policy) : "memory");
}

// Loads a box into each CTA of `multicast_mask`.
DEVICE void tma_load_multicast(void* destination, Mbarrier& full, u16 multicast_mask, const TensorMap& map, int column,
                               int row, int group, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
               ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;"
               ::"r"(get_shared_address(destination)), "l"(&map), "r"(column), "r"(row), "r"(group),
               "r"(get_shared_address(&full)), "h"(multicast_mask), "l"(policy) : "memory");
}

DEVICE void tma_store(u32 source, const TensorMap& map, int column, int row, int group, u64 policy) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;"
               "cp.async.bulk.commit_group;"
               ::"l"(&map), "r"(column), "r"(row), "r"(group), "r"(source), "l"(policy) : "memory");
}

// A TMA store of contiguous bytes, which needs no tensor map. Addresses and size are multiples of 16.
DEVICE void tma_store_bytes(void* destination, u32 source, u32 byte_count) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2; cp.async.bulk.commit_group;"
               ::"l"(destination), "r"(source), "r"(byte_count) : "memory");
}

// Waits until this thread's TMA stores have finished reading shared memory.
DEVICE void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// Orders this thread's generic-proxy accesses to shared memory before TMA's async-proxy accesses.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// stmatrix of four 8×8 matrices of 16-bit values. Each lane passes the address of one row.
template <bool TRANSPOSED>
DEVICE void store_matrices(u32 address, const u32* v) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(address), "r"(v[0]), "r"(v[1]), "r"(v[2]), "r"(v[3]) : "memory");
}

// A predicated store, where the compiler would emit a branch.
DEVICE void store_if(bool predicate, void* address, u32 bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b32 [%1], %2; }"
               ::"r"(u32(predicate)), "l"(address), "r"(bits));
}

DEVICE void store_if(bool predicate, void* address, u16 bits) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.b16 [%1], %2; }"
               ::"r"(u32(predicate)), "l"(address), "h"(bits));
}

DEVICE u32 pack_pair(float low, float high, bool is_bfloat16) {
  u32 bits;
  if (is_bfloat16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
  return bits;
}
