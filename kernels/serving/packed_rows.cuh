// A warp's 16 rows of a piece: their queries, their softmax and their output. Each row has a token
// and a head of its own, so a decode's few rows lie together whatever the size of its group.
#pragma once
#include "attention/draft_mask.cuh"
#include "attention/scoring.cuh"
#include "serving/cache_copy.cuh"
#include "serving/results.cuh"

constexpr int kDimSteps = ceil_div(kHeadDim, kFragmentColumns);
constexpr int kKeySteps = kKeyTile / kFragmentColumns;
// A wide output does not fit in one warp's registers, so several warps each hold some columns.
constexpr int kColumnParts = COLUMN_PARTS, kOwnColumns = kValueDim / kColumnParts;
constexpr int kOutWidth = round_up(kOwnColumns, kFragmentColumns);

// What a lane's queries were multiplied by.
struct Gains {
  float of_row[kLaneRows] = {1.f, 1.f};
};

// Where a lane's two rows go: to the output or, if their tile is split, to the workspace.
struct Destination {
  void* rows[kLaneRows];  // the lane's first columns, or null for a row that does not exist
  float factors[kLaneRows];
  bool split;

  DEVICE Destination moved(int columns) const {
    Destination to = *this;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      if (rows[r]) to.rows[r] = static_cast<char*>(rows[r]) + columns * (split ? 4 : kElementBytes);
    }
    return to;
  }
};

class PackedRows {
 public:
  Accumulator<kKeyTile> scores;
  Accumulator<kOutWidth> out;

  DEVICE PackedRows(const Params& params, int warp) : params_(params), first_(warp * kWarpRows) {}

  // Starts to copy the queries into 16 rows of `buffer` that only this warp uses. FP8 queries
  // fill every second chunk, and are widened from there.
  template <class Buffer>
  DEVICE void request_queries(const Piece& piece, Buffer& buffer, int buffer_row) const {
    const int lane = ptx::thread_anew() % kWarpSize, chunk = lane % kRowLanes;
    const Piece tile = piece;  // or each copy would make the compiler read it again
    const u16* queries = tile.queries;
    ptx::sync_warp();
#pragma unroll
    for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
      const int row = pass + lane / kRowLanes;
      const u16* source =
          queries + tile.row(params_, first_ + row).offset(params_.q) / kQueriesPerColumn;
#pragma unroll
      for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        const int column = panel * kPanelColumns + chunk * kChunkColumns;
        if (chunk % kQueriesPerColumn != 0) continue;
        ptx::copy_async(buffer.chunk_address(panel, buffer_row, row, chunk),
                        source + column / kQueriesPerColumn,
                        column < kHeadDim && first_ < tile.rows);
      }
    }
    ptx::commit_copies();
  }

  // The queries must have arrived. keep(step, fragment) gets those below kKeptSteps, and the rest
  // are left ready in the buffer.
  template <int kKeptSteps, class Buffer, class Keep>
  static DEVICE Gains take_queries(Buffer& buffer, int buffer_row, Keep keep) {
    const int lane = ptx::thread_anew() % kWarpSize;
    auto address = [&](int step) { return buffer.fragment_address(buffer_row, step, lane); };
    if constexpr (kFp8Queries) widen_queries(buffer, buffer_row, lane);
    ptx::sync_warp();
    Gains gains;
    if constexpr (kNarrowsQueries) gains = find_gains(address);
#pragma unroll
    for (int step = 0; step < (kRewritesQueries ? kDimSteps : kKeptSteps); ++step) {
      ptx::Fragment query = ptx::load_matrix(address(step));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        u32& pair = query.pairs[i];
        if constexpr (kNegativeScale) pair ^= 0x80008000u;
        if constexpr (kNarrowsQueries) {
          pair = ptx::pack<Dtype::kFp16>(ptx::unpack<kDtype>(pair, 0) * gains.of_row[i % 2],
                                         ptx::unpack<kDtype>(pair, 1) * gains.of_row[i % 2]);
        }
      }
      if (step < kKeptSteps) {
        keep(step, query);
      } else {
        ptx::store_matrix(address(step), query);
      }
    }
    return gains;
  }

  DEVICE void begin(const Piece& piece, Gains gains) {
    const int lane = ptx::thread_anew() % kWarpSize;
    auto row = [&](int index) { return piece.row(params_, first_ + index); };
    mask_ = Mask::of(params_, piece.sequence.uniform());
    auto keys = [&](int begin_row, int end_row) -> KeyRange {
      auto uniform = [](int key) { return ptx::in_uniform_register(max(key, 0)); };
      return {kWindow ? uniform(mask_.begin(row(begin_row).token)) : 0,
              uniform(first_ < piece.rows ? mask_.end(row(end_row).token) : 0)};
    };
    seen_by_any_ = keys(0, kWarpRows - 1), seen_by_all_ = keys(kWarpRows - 1, 0);
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) tokens_[r] = row(row_in_warp(lane, r)).token;
    scoring_.begin(params_, piece.batch,
                   [&](int r) { return piece.head + row(row_in_warp(lane, r)).head; });
    if constexpr (kDraftMask) batch_ = ptx::in_uniform_register(piece.batch);
    if constexpr (k8BitCache) set_units(piece.key_scale, gains.of_row);
    softmax_.reset();
    out.clear();
  }

  DEVICE bool sees(int key) const {
    return key < seen_by_any_.end && (!kWindow || key + kKeyTile > seen_by_any_.begin);
  }

  // Turns the scores of the block at `key` into weights. A warp that sees none of it skips that.
  template <bool kFirst>
  DEVICE void weigh(int key) {
    const bool cuts_end = key + kKeyTile > seen_by_all_.end;
    const bool cuts_begin = kWindow && key < seen_by_all_.begin;
    const bool cuts_drafts = drafts_cut(params_, mask_, key, kKeyTile);
    auto score = [&](bool begin, bool end) {
      if (k8BitCache && !units_folded_) apply_units();
      scoring_.apply(
          params_, mask_, scores, [&](int r) { return tokens_[r]; }, key, own_lane(), begin, end);
    };
    if (!cuts_end && !cuts_begin && !cuts_drafts) {
      score(false, false);
    } else if (sees(key)) {
      score(cuts_begin, cuts_end);
      if (cuts_drafts) {
        apply_draft_mask(params_, mask_, batch_, scores, [&](int r) { return tokens_[r]; }, key);
      }
    } else {
      scores.clear();
      ptx::pin(scores.values);  // or the zeros are hoisted into a second set of registers
      softmax_.must_rescale = false;
      return;
    }
    softmax_.absorb<kFirst>(scores, k8BitCache ? scale_log2_ : params_.scale_log2);
    ptx::pin(scores.values);
  }

  DEVICE ptx::Fragment weights(int step) const { return softmax_.weights(scores, step); }

  DEVICE void rescale() {
    if (softmax_.must_rescale) out.scale_rows(softmax_.rescale);
  }

  // What rescale() multiplies by, for an output that other warps hold.
  DEVICE float rescale_factor(int r) const {
    return softmax_.must_rescale ? softmax_.rescale[r] : 1.f;
  }

  // Needs only the softmax, so the last values may still be on their way. It writes the LSE or, for
  // a tile that is split, each row's total.
  DEVICE Destination finish(const Piece piece) const {
    const int lane = ptx::thread_anew() % kWarpSize, part = lane % kLanesPerRow;
    Destination to = {.split = static_cast<bool>(ptx::uniform(piece.splits > 1))};
    RowTotal totals[kLaneRows] = {softmax_.total(0), softmax_.total(1)};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      RowTotal& total = totals[r];
      total.sum *= piece.sum_factor;
      if (k8BitCache && units_folded_) total.reference *= key_scale_;
      const int row = first_ + row_in_warp(lane, r);
      const bool inside = row < piece.rows;
      if (to.split) {
        ResultRow& result = ResultRow::all(params_)[piece.first_result + row * piece.splits];
        if (inside) to.rows[r] = reinterpret_cast<float2*>(result.out) + part;
        if (inside) result.totals[part] = {total.reference, total.sum};
      } else {
        const Row place = piece.row(params_, row);
        float lse;
        finish_row(params_, piece.head + place.head, total, to.factors[r], lse);
        if constexpr (k8BitCache) to.factors[r] *= piece.value_scale;
        if (params_.lse && inside && part == 0) piece.lse[place.lse_offset(params_)] = lse;
        if (inside) to.rows[r] = piece.out + place.offset(params_.out) + part * kChunkColumns;
      }
    }
    return to;
  }

  DEVICE void store(const Destination& to) const {
    if (!ptx::any_lane(to.rows[0] != nullptr)) return;
    to.split ? store_results(to) : store_output(to);
  }

 private:
  static constexpr bool kNarrowsQueries = kDtype != kMathType && !kFp8Queries;
  static constexpr bool kRewritesQueries = kNarrowsQueries || kNegativeScale;
  static constexpr int kRowLanes = kPanelColumns / kChunkColumns, kPassRows = kWarpSize / kRowLanes;

  // Each lane widens the chunks that it copied itself, into them and their right neighbours.
  template <class Buffer>
  static DEVICE void widen_queries(Buffer& buffer, int buffer_row, int lane) {
    static_assert(!kFp8Queries || kCacheType == CacheType::kE4m3, "they are widened as it is");
    const int chunk = lane % kRowLanes;
    if (chunk % kQueriesPerColumn != 0) return;
#pragma unroll
    for (int pass = 0; pass < kWarpRows; pass += kPassRows) {
#pragma unroll
      for (int panel = 0; panel < Buffer::kPanels; ++panel) {
        auto at = [&](int index) -> uint4& {
          return *reinterpret_cast<uint4*>(
              buffer.chunk_address(panel, buffer_row, pass + lane / kRowLanes, index));
        };
        const uint4 bytes = at(chunk);
        at(chunk) = widen_chunk(bytes.x, bytes.y), at(chunk + 1) = widen_chunk(bytes.z, bytes.w);
      }
    }
  }

  // fp16 has a narrower range than bf16. A row whose largest value lies outside the comfortable
  // part of it is brought to about 2^13 by a power of two.
  template <class Address>
  static DEVICE Gains find_gains(Address address) {
    Gains gains;
    float largest[kLaneRows] = {};
    constexpr int kAtOnce = kHeadDim > 256 ? 4 : kDimSteps;  // as registers allow
#pragma unroll kAtOnce
    for (int step = 0; step < kDimSteps; ++step) {
      const ptx::Fragment query = ptx::load_matrix(address(step));
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& own = largest[i / 2 % 2];
        own = fmaxf(own, fabsf(ptx::unpack<kDtype>(query.pairs[i / 2], i % 2)));
      }
    }
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float top = RowLanes::max(largest[r]);
      if (top != 0.f && (top < 0x1p-6f || top > 0x1p15f)) gains.of_row[r] = fp16_gain(top);
    }
    return gains;
  }

  // A unit that all rows share joins the softmax's own scale, which spares a multiplication a
  // score.
  DEVICE void set_units(float key_scale, const float (&gains)[kLaneRows]) {
    const bool usual =
        gains[0] == 1.f && gains[1] == 1.f && key_scale > 0x1p-20f && key_scale < 0x1p20f;
    units_folded_ = !kSoftcap && !kAlibi && !ptx::any_lane(!usual);
    auto uniform = [](float x) {
      return __int_as_float(ptx::in_uniform_register(__float_as_int(x)));
    };
    key_scale_ = uniform(key_scale);
    scale_log2_ = uniform(params_.scale_log2 * (units_folded_ ? key_scale : 1.f));
    inverse_gains_ =
        ptx::pack<Dtype::kBf16>(inverse_of_power(gains[0]), inverse_of_power(gains[1]));
  }

  // From products with an 8-bit cache to scores. The shuffle keeps this out of the usual path.
  DEVICE void apply_units() {
    const u32 inverses = ptx::shuffle(inverse_gains_, ptx::thread_anew() % kWarpSize);
    scores.scale_rows({key_scale_ * ptx::unpack<Dtype::kBf16>(inverses, 0),
                       key_scale_ * ptx::unpack<Dtype::kBf16>(inverses, 1)});
  }

  DEVICE void store_results(const Destination& to) const {
#pragma unroll
    for (int i = 0; i < kOwnColumns / 2; i += 2) {
      const ptx::GlobalPointer pairs(static_cast<float2*>(to.rows[RowLanes::row_of(i)]));
      if (to.rows[RowLanes::row_of(i)]) {
        pairs.store(RowLanes::column_of(i) / 2, {out.values[i], out.values[i + 1]});
      }
    }
  }

  // The four lanes of a row trade their pairs of columns, until each has 16 bytes in a row.
  // Shuffles are slow while wgmma reads shared memory, so many go out together.
  DEVICE void store_output(const Destination& to) const {
    constexpr int kChunks = kOwnColumns / kChunkColumns;
    constexpr int kAtOnce =
        kChunks > 4 && kTileRows <= 128 && kColumnParts == 1 ? 8 : 4;  // as registers allow
    const int part = ptx::thread_anew() % kLanesPerRow;
#pragma unroll
    for (int first = 0; first < kChunks; first += kAtOnce) {
      u32 pairs[kLaneRows][kAtOnce] = {};
      auto for_each = [&](auto visit) {
#pragma unroll
        for (int i = 0; i < kLaneRows * kAtOnce; ++i) visit(i / kAtOnce, i % kAtOnce);
      };
      for_each([&](int r, int i) {
        if (first + i >= kChunks) return;
        const float* values = out.values + 4 * (first + i) + 2 * r;
        pairs[r][i] = ptx::pack<kDtype>(values[0] * to.factors[r], values[1] * to.factors[r]);
      });
#pragma unroll
      for (int bit = 1; bit < kLanesPerRow; bit *= 2) {
        for_each([&](int r, int i) {
          if (i & bit) return;
          u32 &low = pairs[r][i], &high = pairs[r][i | bit];
          const float given = __uint_as_float(part & bit ? low : high);
          const u32 taken = __float_as_uint(ptx::shuffle_xor(given, bit));
          low = part & bit ? taken : low, high = part & bit ? high : taken;
        });
      }
      for_each([&](int r, int i) {
        const bool exists = first + i + kLanesPerRow <= kChunks || first + i + part < kChunks;
        if (i % kLanesPerRow != 0 || !exists || !to.rows[r]) return;
        const u32* own = pairs[r] + i;
        ptx::GlobalPointer(static_cast<uint4*>(to.rows[r]))
            .store(first + i, {own[0], own[1], own[2], own[3]});
      });
    }
  }

  const Params& params_;
  const int first_;  // in the tile
  Mask mask_;
  KeyRange seen_by_any_, seen_by_all_;  // of the warp's rows
  int tokens_[kLaneRows];
  int batch_;  // for the draft mask
  float key_scale_, scale_log2_;
  u32 inverse_gains_;  // of both rows, as bf16
  bool units_folded_;
  Scoring scoring_;
  OnlineSoftmax<kMathType, true> softmax_;
};
