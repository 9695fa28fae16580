// The copies that CK's preshuffled pipelines require from their caller. Only x goes through LDS.
#define PRESHUFFLED_WEIGHT
#include "amd/ck_pipeline.h"
#include "amd/preshuffled_operand.h"

struct SharedX : SharedOperand<SWIZZLED, TILE_M, REPEATS_M> {
  // PreshuffledXRead applies the swizzle itself, and a descriptor without it compiles faster.
  struct View : decltype(ck::make_naive_tensor_descriptor_packed(number_tuple<REPEATS_M, WAVES_M, MFMA, TILE_K>)) {
    using Owner = SharedX;
  };
};

union Shared {
  using X = SharedX;
  using W = X;  // these pipelines read only the vector length from w's LDS descriptors
  X x;
  Staging staging;
};
static_assert(WAVES_M == 1);

// An iteration multiplies two K tiles, as does the tail. Tiles past the end of K load as zeros. Returns CK's tile
// count, from which it subtracts two even if there is no tail.
template <ck::TailNumber TAIL>
DEVICE int count_pipeline_tiles(const WorkTile& tile) {
  return (tile.k_length - 1 >> __builtin_ctz(TILE_K)) + (TAIL == NO_TAIL ? 3 : 1);
}

// Sets 16 bytes of an operand's registers; see ck_registers.h.
template <int OFFSET, class Registers>
DEVICE void set_register_bytes(Registers& registers, Vector<u32, 4> data) {
  auto& vector = registers.vectors[OFFSET / BYTES_PER_MFMA_OPERAND];
#ifdef __gfx950__
  auto words = __builtin_bit_cast(Vector<u32, 8>, vector);
  if constexpr (OFFSET % BYTES_PER_MFMA_OPERAND) words.hi = data;
  else words.lo = data;
#else
  const auto words = data;
#endif
  vector = __builtin_bit_cast(typename Registers::Bytes, words);
}

// The counterpart of OperandRead. A lane reads the columns of x that it loads from w.
template <class Source, class Destination, class View, class Layout, class Lengths, class Order, int... WIDTHS>
struct PreshuffledXRead {
  template <class Index>
  DEVICE PreshuffledXRead(const Index&) {}

  // `Step` is (repeat, 0, 0, wave load, 0, 0).
  template <class Step, class Buffer, class Origin, class Registers>
  DEVICE void Run(const View&, Step, const Buffer& buffer, const Layout&, Origin, Registers& registers) const {
    constexpr int REPEAT = Step{}[Number<0>{}], LOAD_STEP = Step{}[Number<3>{}] * K_PER_WAVE_LOAD / LOAD_BYTES;
    constexpr int REGISTER_OFFSET = Layout{}.CalculateOffset(Origin{});
    const u8* base = reinterpret_cast<const u8*>(buffer.p_data_) + REPEAT * MFMA * Shared::X::ROW_STRIDE;
    const u32 offset = Shared::X::get_offset(get_lane_index() % MFMA, get_lane_index() / MFMA, LOAD_STEP);
    set_register_bytes<REGISTER_OFFSET>(registers, read_memory<Vector<u32, 4>>(base + offset));
  }
};

#undef ThreadwiseTensorSliceTransfer_v4
#define ThreadwiseTensorSliceTransfer_v4 PreshuffledXRead

// Adapts a TileCopy to these pipelines, which pass the LDS buffer, and the index of a register buffer. One register
// buffer suffices, because each RunWrite precedes the next RunRead.
template <class Copy>
struct XCopyAdapter {
  Copy& copy;

  DEVICE void RunRead(Unused, Unused, int = 0) { copy.RunRead({}, {}); }
  DEVICE void MoveSrcSliceWindow(Unused, Unused) { copy.MoveSrcSliceWindow({}, {}); }

  template <class Buffer>
  DEVICE void RunWrite(Unused, Buffer& buffer, int = 0) {
    copy.RunWrite(reinterpret_cast<Shared::X*>(buffer.p_data_), buffer);
  }
};

// Loads a K tile of w into the registers that the MFMAs read, which are indexed by (repeat, wave load, byte).
struct WeightCopy {
  static constexpr int LOADS_PER_PANEL = TILE_K / K_PER_WAVE_LOAD, LOADS = REPEATS_N * LOADS_PER_PANEL;
  PreshuffledOperand operand;
  bool is_prefetched = false;  // a constant after inlining
  Vector<u32, 4> vectors[LOADS];

  // The pipelines load only the first tile of w before their loop.
  DEVICE void prefetch(int tile) {
    if (tile == 0) load_tile(), is_prefetched = true;
  }

  DEVICE void load_tile() {
    ck::static_for<0, LOADS, 1>{}(
        [&](auto i) { vectors[i] = operand.load(i / LOADS_PER_PANEL, i % LOADS_PER_PANEL * K_PER_WAVE_LOAD); });
  }

  template <class Layout, class Origin, class Registers>
  DEVICE void Run(Unused, Unused, const Layout&, const Origin&, Registers& registers) {
    if (!is_prefetched) load_tile();
    is_prefetched = false;
    ck::static_for<0, LOADS, 1>{}([&](auto i) { set_register_bytes<i * LOAD_BYTES>(registers, vectors[i]); });
  }

  DEVICE void MoveSrcSliceWindow(Unused, Unused) { operand.advance(TILE_K); }
};

DEVICE WeightCopy make_w_copy(u32 row_stride, const WorkTile& tile) { return {PreshuffledOperand(row_stride, tile)}; }
