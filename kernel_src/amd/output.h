// The matrix that the epilogue stores to, and the conversion to its type.
#include "amd/scales_and_bias.h"

// The stores test bits of the type, because comparisons would become a switch, which takes more instructions.
static_assert(FLOAT32 == 0 && BFLOAT16 == 1 && FLOAT16 == 2);

struct Output {
  u8* base;
  i64 row_bytes, column_bytes;
  int type;
};

DEVICE Output get_output(const Launch& launch, const WorkTile& tile) {
  u8* base = GlobalPointer{launch.splits > 1 ? launch.workspace.address : launch.out.address};
  if (tile.output_matrix) {
    base += tile.output_matrix * launch.output_matrix_bytes;
    reconverge_wave();  // keeps this a branch, which the compiler cannot move past the mainloop
  }
  return {base, launch.output_row_bytes, launch.output_column_bytes, launch.output_type};
}

// `address + index * stride` in two instructions. Addresses have 48 bits, so if the stride's high word is not zero,
// both it and any valid index fit the 24-bit multiplier.
DEVICE u8* advance_address(u8* address, u32 index, i64 stride) {
  auto words = __builtin_bit_cast(Vector<u32, 2>, u64(address) + u64(index) * u32(stride));
  words.y += (index & 0xffffff) * (stride >> 32 & 0xffffff);
  return GlobalPointer{__builtin_bit_cast(u64, words)};
}

// Rounds to nearest even. All lanes of a wave call this together.
template <class T, int COUNT>
DEVICE void convert_quads(const Quad* quads, Vector<T, 4> (&converted)[COUNT]) {
#pragma unroll
  for (int q = 0; q < COUNT; q++) converted[q] = __builtin_convertvector(quads[q], Vector<T, 4>);
}

#ifndef __gfx950__
// gfx942 has no bf16 conversion, and half of the compiler's sequence keeps a NaN's payload from carrying into the sign.
// Here a wave does that only if it has a NaN, which a sum of its values reveals.
template <int COUNT>
DEVICE void convert_quads(const Quad* quads, Vector<__bf16, 4> (&converted)[COUNT]) {
  Vector<float, 2> sum = quads[0].lo + quads[0].hi;
  u32 bits[4 * COUNT];
#pragma unroll
  for (int q = 1; q < COUNT; q++) sum += quads[q].lo + quads[q].hi;
#pragma unroll
  for (int i = 0; i < 4 * COUNT; i++) {
    bits[i] = float_as_bits(quads[i / 4][i % 4]);
    bits[i] += 0x7fff + (bits[i] >> 16 & 1);
  }
  if (__builtin_expect(__builtin_amdgcn_ballot_w64(__builtin_isunordered(sum.x, sum.y)), 0)) {
#pragma unroll
    for (int i = 0; i < 4 * COUNT; i++) bits[i] = __builtin_isnan(quads[i / 4][i % 4]) ? 0x7fc00000 : bits[i];
  }
  const auto pack_high_halves = [&](int i) { return __builtin_amdgcn_perm(bits[i + 1], bits[i], 0x07060302); };
#pragma unroll
  for (int q = 0; q < COUNT; q++) {
    const Vector<u32, 2> words = {pack_high_halves(4 * q), pack_high_halves(4 * q + 2)};
    converted[q] = __builtin_bit_cast(Vector<__bf16, 4>, words);
  }
}
#endif
