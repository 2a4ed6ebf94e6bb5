// The kernels that run ahead of 8-bit attention. attention/prepared.cuh describes their results.
//
// 8-bit tensor cores sum only along rows, so V is transposed: once here, and not again for each
// tile of queries. With kQuantizes, the 16-bit Q, K and V are rounded to 8 bits on the way.
#pragma once
#include "attention/prepared.cuh"
#include "attention/shared_tile.cuh"
#include "ptx/global.cuh"

namespace preparing {

constexpr int kThreads = PREPARE_THREADS, kRows = KEY_TILE;
// Enough to keep the memory busy, by the registers that a piece takes.
constexpr int kBlocksPerSm =
    kRows * (kHeadDim > kValueDim ? kHeadDim : kValueDim) <= 128 * 128 && kHeadDim <= 128 ? 3 : 2;
constexpr float kLargestE4m3 = 448.f, kLargestInt8 = 127.f;

// Eight values of a row of Q or K. A row takes a power of two of neighbouring lanes.
constexpr int kChunkValues = 8;
constexpr int kRowLanes = kHeadDim <= 32 ? 4 : kHeadDim <= 64 ? 8 : kHeadDim <= 128 ? 16 : 32;
constexpr int kRowsPerPass = kThreads / kRowLanes;
using RowSet = LaneSet<1, kRowLanes / 2>;

union Storage {
  float largest[kThreads / kWarpSize];
  float sums[kThreads][kChunkValues];
};

static_assert(sizeof(Storage) == PREPARE_SMEM_BYTES,
              "Python's shared-memory figure is out of date");

DEVICE const u16* row_address(const StridedTensor& tensor, int batch, int head, int row) {
  return tensor.values + batch * tensor.batch_stride + head * tensor.head_stride +
         row * tensor.row_stride;
}

// A thread block's work: the rows of one slot of one head. A spare slot has none.
struct Piece {
  int batch, head, slot;
  Span rows;

  static DEVICE Piece of(const Params& params, u32 index, u32 heads, const int* offsets, int rows,
                         u32 slots_per_sequence) {
    const int head = index % heads, slot = index / heads;
    int batch = min(slot / slots_per_sequence, params.batch - 1u);
    Span sequence = {0, rows};
    if (kVariableLengths && offsets) {
      batch = last_at_most(params.batch, slot, [&](int b) { return offsets[b] / kRows + b; });
      sequence = Span::between(offsets, batch, rows);
    }
    const i64 first =
        (slot - batch * static_cast<i64>(slots_per_sequence) - sequence.start / kRows) * kRows;
    if (first < 0 || first >= sequence.length) return {batch, head, slot, {0, 0}};
    const int passed = first;
    return {batch, head, slot, {sequence.start + passed, min(sequence.length - passed, kRows)}};
  }

  DEVICE KeySlot<kRows> key_slot(const Params& params) const {
    return {head * params.prepared.key_slots + slot};
  }
};

// The largest magnitude so far. NaN counts as infinite, so that it spoils the scale and shows.
struct Largest {
  u32 bits = 0;

  DEVICE void add(float value) { bits = max(bits, __float_as_uint(fabsf(value))); }
  DEVICE float of_thread() const { return __uint_as_float(min(bits, 0x7f800000u)); }

  DEVICE float of_block() const {
    float (&of_warps)[kThreads / kWarpSize] = ptx::dynamic_shared<Storage>().largest;
    using Warp = LaneSet<1, kWarpSize / 2>;
    of_warps[threadIdx.x / kWarpSize] = Warp::max(of_thread());
    __syncthreads();
    return Warp::max(of_warps[threadIdx.x % (kThreads / kWarpSize)]);
  }
};

// ---- Q and K ----

struct Chunk {
  u32 pairs[kChunkValues / 2] = {};

  static DEVICE int column() { return threadIdx.x % kRowLanes * kChunkValues; }
  static DEVICE int row(int pass) { return pass * kRowsPerPass + threadIdx.x / kRowLanes; }

  DEVICE void load(const u16* row) {
    if (column() < kHeadDim) ptx::load_once<4>(pairs, row + column());
  }
  DEVICE float operator[](int i) const { return ptx::unpack<kDtype>(pairs[i / 2], i % 2); }
};

// Stretches a largest magnitude to the end of kScoreType's range. Zeros stay zeros.
struct Quantizer {
  float scale, gain;

  DEVICE explicit Quantizer(float largest) {
    scale = largest * (1.f / (kScoreType == Dtype::kInt8 ? kLargestInt8 : kLargestE4m3));
    gain = scale < 0x1p-120f ? 0.f : ptx::reciprocal(scale);
  }

  // value(i) is the chunk's. The rows are padded to 16 bytes.
  template <class Value>
  DEVICE void store(const u16* row, Value value) const {
    if (Chunk::column() >= round_up(kHeadDim, kChunkBytes)) return;
    *reinterpret_cast<uint2*>(const_cast<u16*>(row) + Chunk::column() / 2) = {word(value, 0),
                                                                              word(value, 4)};
  }

  template <class Value>
  DEVICE u32 word(Value value, int i) const {
    if constexpr (kScoreType == Dtype::kE4m3) {
      return ptx::pack_e4m3(value(i) * gain, value(i + 1) * gain, value(i + 2) * gain,
                            value(i + 3) * gain);
    } else {
      // Adding this leaves the rounded integer in the lowest byte.
      auto byte = [&](int j) { return __float_as_uint(fmaf(value(i + j), gain, 0x1.8p23f)); };
      return __byte_perm(__byte_perm(byte(0), byte(1), 0x40), __byte_perm(byte(2), byte(3), 0x40),
                         0x5410);
    }
  }
};

DEVICE float* mean_of(const Params& params, int batch, int kv_head) {
  return in_workspace<float>(params, params.prepared.means_at) +
         static_cast<i64>(batch * params.kv_heads + kv_head) * (kRowLanes * kChunkValues);
}

// A thread's chunks of a piece of Q or K, and of the keys' mean.
struct Chunks {
  static constexpr int kPasses = ceil_div(kRows, kRowsPerPass);

  const Piece& piece;
  Chunk of_pass[kPasses];
  float mean[kChunkValues];

  DEVICE Chunks(const Params& params, const Piece& piece, const StridedTensor& source, int kv_head)
      : piece(piece) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (has(pass)) of_pass[pass].load(row_in(source, pass));
    }
    const float4* quads =
        reinterpret_cast<float4*>(mean_of(params, piece.batch, kv_head) + Chunk::column());
#pragma unroll
    for (int i = 0; i < kChunkValues; i += 4) {
      const float4 quad = quads[i / 4];
      mean[i] = quad.x, mean[i + 1] = quad.y, mean[i + 2] = quad.z, mean[i + 3] = quad.w;
    }
  }

  DEVICE bool has(int pass) const { return Chunk::row(pass) < piece.rows.length; }
  DEVICE const u16* row_in(const StridedTensor& tensor, int pass) const {
    return row_address(tensor, piece.batch, piece.head, piece.rows.start + Chunk::row(pass));
  }
};

DEVICE StridedTensor moved_to(const Params& params, StridedTensor tensor, i64 offset_bytes) {
  tensor.values = in_workspace<u16>(params, offset_bytes);
  return tensor;
}

DEVICE void quantize_keys(const Params& params, const Piece& piece) {
  Chunks keys(params, piece, params.prepared.source_k, piece.head);
  Largest largest;
#pragma unroll
  for (int i = 0; i < Chunks::kPasses * kChunkValues; ++i) {
    const int pass = i / kChunkValues, column = i % kChunkValues;
    if (keys.has(pass)) largest.add(keys.of_pass[pass][column] - keys.mean[column]);
  }
  const Quantizer quantizer(largest.of_block());
  for (Chunk& chunk : keys.of_pass) ptx::pin(chunk.pairs);  // or all stay widened, in registers
  if (threadIdx.x == 0) piece.key_slot(params).scales(params).key = quantizer.scale;
  const StridedTensor target = moved_to(params, params.k, params.prepared.k_at);
#pragma unroll
  for (int pass = 0; pass < Chunks::kPasses; ++pass) {
    if (!keys.has(pass)) break;
    quantizer.store(keys.row_in(target, pass),
                    [&](int i) { return keys.of_pass[pass][i] - keys.mean[i]; });
  }
}

// Each row has a scale of its own, which costs the attention kernel nothing.
DEVICE void quantize_queries(const Params& params, const Piece& piece) {
  const Chunks queries(params, piece, params.prepared.source_q, params.group.quotient(piece.head));
  const StridedTensor target = moved_to(params, params.q, params.prepared.q_at);
  RowScale* scales = row_scales_of(params, piece.batch, piece.head) + piece.rows.start;
#pragma unroll
  for (int pass = 0; pass < Chunks::kPasses; ++pass) {
    const Chunk& chunk = queries.of_pass[pass];
    Largest largest;
    float shift = 0.f;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) {
      largest.add(chunk[i]);
      shift = fmaf(chunk[i], queries.mean[i], shift);
    }
    const Quantizer quantizer(RowSet::max(largest.of_thread()));
    shift = RowSet::sum(shift);
    if (!queries.has(pass)) continue;
    quantizer.store(queries.row_in(target, pass), [&](int i) { return chunk[i]; });
    if (Chunk::column() == 0) scales[Chunk::row(pass)] = {quantizer.scale, shift};
  }
}

// ---- V ----

// 16 keys of four columns. Two neighbouring lanes have a step's keys, and so write whole sectors.
class Patch {
 public:
  static constexpr int kKeys = 16, kColumns = 4;
  static constexpr int kCount = kRows / kKeys * (kValueColumns / kColumns);

  DEVICE void load(const Params& params, const Piece& piece, u32 index) {
    half_ = index % 2, column_ = index / 2 % (kValueColumns / kColumns) * kColumns;
    step_ = index / 2 / (kValueColumns / kColumns);
    const int first = step_ * kKeysPerStep + half_ * kKeys;
    const u16* source = row_address(params.v, piece.batch, piece.head, piece.rows.start + first) +
                        column_ / kColumns * kWords * 2;
    const int keys = column_ < kValueDim ? piece.rows.length - first : 0;
#pragma unroll
    for (int key = 0; key < kKeys; ++key, source += params.v.row_stride) {
      if (key < keys) ptx::load_once<kWords>(words_[key], source);
    }
  }

  DEVICE void measure(Largest& largest) {
#pragma unroll
    for (int i = 0; i < kKeys * kColumns; ++i) largest.add(value(i / kColumns, i % kColumns));
    for (auto& words : words_) ptx::pin(words);  // or all stay widened, in registers
  }

  // The keys go in the order in which weights come out of Accumulator::fragment(). For an e4m3
  // output, the columns go in the order that the same function then undoes.
  DEVICE void store(char* image, float gain) const {
    using Image = SharedTile<kValueColumns, kRows / 2, kKeysPerStep / 2>;
    if (step_ >= Image::kPanels) return;
#pragma unroll
    for (int c = 0; c < kColumns; ++c) {
      const int row = kOutType == Dtype::kE4m3 ? column_at_byte(column_ + c) : column_ + c;
      *reinterpret_cast<uint4*>(image + step_ * Image::kPanelBytes +
                                Image::chunk_offset(row, half_)) = {
          word(0, c, gain), word(4, c, gain), word(8, c, gain), word(12, c, gain)};
    }
  }

 private:
  static constexpr int kWords = kQuantizes ? 2 : 1;

  DEVICE float value(int key, int c) const {
    return ptx::unpack<kDtype>(words_[key][c / 2 % kWords], c % 2);
  }

  DEVICE u32 word(int byte, int c, float gain) const {
    if constexpr (kQuantizes) {
      auto at = [&](int i) { return value(column_at_byte(byte + i), c) * gain; };
      return ptx::pack_e4m3(at(0), at(1), at(2), at(3));
    } else {
      auto interleaved = [&](int i) {  // two columns of two keys
        const int key = column_at_byte(byte + i);
        return __byte_perm(words_[key][0], words_[key + 1][0], c / 2 ? 0x7362 : 0x5140);
      };
      return __byte_perm(interleaved(0), interleaved(2), c % 2 ? 0x7632 : 0x5410);
    }
  }

  u32 words_[kKeys][kWords] = {};
  int half_, column_, step_;
};

// The least power of 16 that brings `largest` into range. Its bounds keep a sum within fp32 when it
// passes from one block's scale to another's.
DEVICE float value_scale_for(float largest) {
  constexpr int kBias = 127, kMantissaBits = 23, kLeast = -48, kMost = 40;
  const int bits = __float_as_int(largest * (1.f / kLargestE4m3));
  const int exponent = ((bits - 1) >> kMantissaBits) + 1 - kBias;
  return __int_as_float((min(max((exponent + 3) & ~3, kLeast), kMost) + kBias) << kMantissaBits);
}

DEVICE void transpose_values(const Params& params, const Piece& piece) {
  constexpr int kPatches = ceil_div(Patch::kCount, kThreads);
  Patch patches[kPatches];
#pragma unroll
  for (int i = 0; i < kPatches; ++i) patches[i].load(params, piece, i * kThreads + threadIdx.x);
  float scale = 1.f;
  if constexpr (kQuantizes) {
    Largest largest;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) patches[i].measure(largest);
    scale = value_scale_for(largest.of_block());
    if (threadIdx.x == 0) piece.key_slot(params).scales(params).value = scale;
  }
#pragma unroll
  for (int i = 0; i < kPatches; ++i) {
    patches[i].store(piece.key_slot(params).values(params), ptx::reciprocal(scale));
  }
}

// A block for each KV head of each sequence. Taking any one vector from all keys leaves the softmax
// as it is, so the mean of evenly spaced keys serves as well as that of all, and spares a pass.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    average_keys(const __grid_constant__ Params params) {
  if constexpr (kQuantizes) {
    constexpr int kSamples = 256, kAtOnce = 8;
    const int batch = blockIdx.x / params.kv_heads, kv_head = blockIdx.x % params.kv_heads;
    const Span keys = Sequence::of(params, batch).keys(params);
    const int samples = min(keys.length, kSamples);
    const float share = ptx::reciprocal(max(samples, 1));
    float own[kChunkValues] = {};
#pragma unroll 1
    for (int first = 0; first < kSamples / kRowsPerPass; first += kAtOnce) {
      Chunk chunks[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        // From the middle of each stretch, as a model's first key is often unlike the rest.
        const int sample = Chunk::row(first + i);
        const int key = (2 * sample + 1ll) * max(keys.length, kSamples) / (2 * kSamples);
        if (sample < samples)
          chunks[i].load(row_address(params.prepared.source_k, batch, kv_head, keys.start + key));
      }
#pragma unroll
      for (int i = 0; i < kAtOnce * kChunkValues; ++i) {
        own[i % kChunkValues] += chunks[i / kChunkValues][i % kChunkValues] * share;
      }
    }
    float (&sums)[kThreads][kChunkValues] = ptx::dynamic_shared<Storage>().sums;
#pragma unroll
    for (int i = 0; i < kChunkValues; ++i) sums[threadIdx.x][i] = own[i];
    __syncthreads();
    if (threadIdx.x >= kRowLanes * kChunkValues) return;
    float mean = 0.f;
    for (int row = 0; row < kRowsPerPass; ++row) {
      mean += sums[row * kRowLanes + threadIdx.x / kChunkValues][threadIdx.x % kChunkValues];
    }
    mean_of(params, batch, kv_head)[threadIdx.x] = mean;
  }
}

// The blocks take the pieces of V, of K and of Q, as far as each needs preparing.
extern "C" __global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    prepare(const __grid_constant__ Params params) {
  const PreparedLayout& layout = params.prepared;
  const u32 key_pieces = layout.key_slots * params.kv_heads;
  auto of_keys = [&](u32 index) {
    return Piece::of(params, index, params.kv_heads, params.cu_seqlens_k, params.kv_len,
                     layout.key_slots_per_sequence);
  };
  u32 index = blockIdx.x;
  if constexpr (k8BitWeights) {
    if (index < key_pieces) return transpose_values(params, of_keys(index));
    index -= key_pieces;
  }
  if constexpr (kQuantizes) {
    if (index < key_pieces) return quantize_keys(params, of_keys(index));
    quantize_queries(params,
                     Piece::of(params, index - key_pieces, params.heads, params.cu_seqlens_q,
                               params.q_len, layout.query_slots_per_sequence));
  }
}

}  // namespace preparing
