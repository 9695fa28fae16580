// Loads and stores of runs, which are a few contiguous words per thread, at any alignment.
#include "portable.h"

template <int WORDS>
struct alignas(4 * WORDS) Run {
  u32 words[WORDS];
};

#ifdef __CUDACC_RTC__
constexpr bool HAS_PREDICATED_LOADS = true;
#else
constexpr bool HAS_PREDICATED_LOADS = false;  // a conditional load is a branch, after which clang may wait for it
#endif

// A streaming load marks its cache line as the first to evict, which leaves more of the kernel's output in L2.
template <bool IS_STREAMING, int WORDS>
DEVICE Run<WORDS> load_aligned_run(const u8* address) {
#ifdef __CUDACC_RTC__
  if constexpr (IS_STREAMING && WORDS == 1) return {__ldcs(reinterpret_cast<const u32*>(address))};
  if constexpr (IS_STREAMING && WORDS == 4) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(address));
    return {words.x, words.y, words.z, words.w};
  }
#endif
  return *reinterpret_cast<const Run<WORDS>*>(address);
}

// A thread's runs in a tensor that occupies [tensor_start, tensor_end). Strides are in bytes.
struct RunSource {
  const u8 *first, *tensor_start, *tensor_end;
  i64 run_stride, element_stride;
  int run_count, byte_count;  // in bounds; `byte_count` is per run
};

// Runs past `run_count` are 0 or repeat the last one, and bytes past `byte_count` are unspecified.
template <class Element, bool IS_STREAMING, int COUNT, int WORDS>
DEVICE void load_runs(const RunSource& source, Run<WORDS> (&runs)[COUNT]) {
  constexpr int RUN_BYTES = 4 * WORDS, ELEMENT_BYTES = sizeof(Element);
  const u8* last = source.first + (source.run_count - 1) * source.run_stride;
  const u32 misalignment = (u32(u64(source.first)) | u32(source.run_stride)) % RUN_BYTES;
  const bool is_contiguous = source.element_stride == ELEMENT_BYTES;
#pragma unroll
  for (Run<WORDS>& run : runs) run = {};
  if (!HAS_PREDICATED_LOADS && !source.run_count) return;
  const auto for_each_run = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int last_index = source.run_count - 1;
      if constexpr (!HAS_PREDICATED_LOADS)
        visit(i, source.first + u32(i < last_index ? i : last_index) * source.run_stride);
      else if (i < source.run_count) visit(i, source.first + i * source.run_stride);
    }
  };

  if (is_contiguous && !misalignment && last + RUN_BYTES <= source.tensor_end) {
    for_each_run([&](int i, const u8* address) { runs[i] = load_aligned_run<IS_STREAMING, WORDS>(address); });
  } else if (is_contiguous && source.first >= source.tensor_start + 3 && last + RUN_BYTES + 3 <= source.tensor_end) {
    // Load the aligned words that cover each run, and shift them.
    u32 extra_words[COUNT] = {};
    for_each_run([&](int i, const u8* address) {
      const u32 offset = u32(u64(address)) % 4;
      const auto load_word = [&](int word) { return load_aligned_run<IS_STREAMING, 1>(address - offset + 4 * word); };
#pragma unroll
      for (int word = 0; word < WORDS; ++word) runs[i].words[word] = load_word(word).words[0];
      if constexpr (!HAS_PREDICATED_LOADS) extra_words[i] = load_word(offset ? WORDS : 0).words[0];
      else if (offset) extra_words[i] = load_word(WORDS).words[0];
    });
    for_each_run([&](int i, const u8* address) {
      const u32 shift = u32(u64(address)) % 4 * 8;
#pragma unroll
      for (int word = 0; word < WORDS; ++word) {
        const u32 next_word = word + 1 < WORDS ? runs[i].words[word + 1] : extra_words[i];
        runs[i].words[word] = (u64(next_word) << 32 | runs[i].words[word]) >> shift;
      }
    });
  } else {  // strided elements, and both ends of the tensor
    for_each_run([&](int i, const u8* address) {
#pragma unroll
      for (int byte = 0; byte < RUN_BYTES; byte += ELEMENT_BYTES) {
        runs[i].words[byte / 4] |= u32(*reinterpret_cast<const Element*>(address)) << byte % 4 * 8;
        if (byte + ELEMENT_BYTES < source.byte_count) address += source.element_stride;
      }
    });
  }
}

// Stores the first `byte_count` bytes, which are at most the whole run.
template <int WORDS>
DEVICE void store_run(u8* destination, const Run<WORDS>& run, int byte_count) {
  const u32 misalignment = u32(u64(destination)) % (4 * WORDS);
  if (byte_count == 4 * WORDS && !misalignment) {
    *reinterpret_cast<Run<WORDS>*>(destination) = run;
  } else if (WORDS == 4 && byte_count == 16 && misalignment == 8) {
#pragma unroll
    for (int word = 0; word < WORDS; word += 2)
      *reinterpret_cast<Run<2>*>(destination + 4 * word) = {run.words[word], run.words[word + 1]};
  } else if ((misalignment | byte_count) % 4 == 0) {
#pragma unroll
    for (int word = 0; word < WORDS; ++word)
      if (4 * word < byte_count) reinterpret_cast<u32*>(destination)[word] = run.words[word];
  } else if (byte_count == 4 * WORDS && misalignment % 2 == 0) {
    *reinterpret_cast<u16*>(destination) = run.words[0];
#pragma unroll
    for (int word = 1; word < WORDS; ++word)
      *reinterpret_cast<u32*>(destination + 4 * word - 2) = run.words[word - 1] >> 16 | run.words[word] << 16;
    *reinterpret_cast<u16*>(destination + 4 * WORDS - 2) = run.words[WORDS - 1] >> 16;
  } else {
#pragma unroll
    for (int byte = 0; byte < 4 * WORDS; ++byte)
      if (byte < byte_count) destination[byte] = run.words[byte / 4] >> byte % 4 * 8;
  }
}

DEVICE int clamp_count(i64 count, int maximum) { return count < 0 ? 0 : count < maximum ? count : maximum; }

// A thread's position in a tile of 1 << `row_threads_shift` rows of threads that reads columns and writes rows.
// Adjacent lanes span 1 << `row_lanes_shift` rows and then 8 columns, so that both accesses fill whole sectors.
struct TransposeCoordinate {
  u32 row, column;

  DEVICE TransposeCoordinate(u32 thread, u32 row_lanes_shift, u32 row_threads_shift) {
    const u32 row_lanes_mask = (1 << row_lanes_shift) - 1;
    row = (thread & row_lanes_mask) | (thread >> 3 & ((1 << row_threads_shift) - 1) & ~row_lanes_mask);
    column = (thread >> row_lanes_shift & 7) | (thread >> row_threads_shift & ~7);
  }
};
