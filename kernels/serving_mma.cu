// Any mix of prompts, drafts and decodes in one launch, from Ampere on, with mma.sync and cp.async.
//
// A block takes one piece after another (serving/queue.cuh). Its warps share the loads, and each
// owns 16 rows or, where the output is wide, half of their columns; two warps then work out the
// same scores. V travels while the scores are computed, and the next K while the values are added.
//
// The capitalized constants come from attntune/backends/families/serving_mma.py.
#include "attention/warp_product.cuh"
#include "serving/packed_rows.cuh"

constexpr int kWarps = kTileRows / kWarpRows * kColumnParts;
constexpr int kQueryRegisterSteps = QUERY_IN_REGISTERS ? kDimSteps : 0;

using Copier = CacheCopier<kWarps>;

struct Storage {
  Piece piece;
  Plan plans[kCandidates];
  Queue<kCopyAlignment> queue;
  float gains[kColumnParts > 1 ? kTileRows : 1];
  Either<k8BitCache, Copier::Staged, char> staged_k, staged_v;
  SharedTile<kTileRows, padded_columns(kHeadDim), kPanelColumns> q;
  SharedTile<kKeyTile, padded_columns(kHeadDim), kPanelColumns> k;
  SharedTile<kKeyTile, padded_columns(kValueDim), kPanelColumns> v;
};

static_assert(sizeof(Storage) == SMEM_BYTES, "Python's shared-memory figure is out of date");

// K's or V's way into shared memory.
template <int kDim>
struct Operand {
  const Copier& copier;
  const StridedTensor& tensor;
  const char* const& head;
  void *tile, *staged;

  DEVICE void request(Copier::Rows rows) const {
    if constexpr (k8BitCache) {
      copier.stage<kDim>(*static_cast<Copier::Staged*>(staged), head, tensor, rows);
    } else {
      copier.copy<kDim>(tile, head, tensor, rows);
    }
    ptx::commit_copies();
  }

  // Once everybody has this operand, everybody is also done with the other one.
  DEVICE void await() const {
    ptx::wait_for_copies<0>();
    if constexpr (k8BitCache) copier.widen<kDim>(tile, *static_cast<Copier::Staged*>(staged));
    __syncthreads();
  }
};

// Taking the queries may rewrite them, so only one of the warps that share them does it.
DEVICE Gains take_shared_queries(Storage& smem, int first_row, int part) {
  auto gain = [&](int r) -> float& { return smem.gains[first_row + row_in_warp(own_lane(), r)]; };
  if (part == 0) {
    const Gains own = PackedRows::take_queries<0>(smem.q, first_row, [](int, ptx::Fragment) {});
    gain(0) = own.of_row[0], gain(1) = own.of_row[1];
  }
  __syncthreads();
  return {{gain(0), gain(1)}};
}

DEVICE void compute(const Params& params, Storage& smem, int warp) {
  const Piece& piece = smem.piece;
  const Copier copier(params, threadIdx.x);
  const Operand<kHeadDim> keys = {copier, params.k, piece.keys, &smem.k, &smem.staged_k};
  const Operand<kValueDim> values = {copier, params.v, piece.values, &smem.v, &smem.staged_v};
  const int part = warp % kColumnParts, first_row = warp / kColumnParts * kWarpRows;
  const int lane = own_lane(), first_block = piece.first_block;
  PackedRows rows(params, warp / kColumnParts);
  ptx::Fragment queries[kQueryRegisterSteps > 0 ? kQueryRegisterSteps : 1];

  Copier::Rows next = copier.find(piece, piece.end_block - 1);
  if (part == 0) rows.request_queries(piece, smem.q, first_row);
  keys.request(next);
  ptx::wait_for_copies<1>();
  if constexpr (kColumnParts > 1) {
    rows.begin(piece, take_shared_queries(smem, first_row, part));
  } else {
    rows.begin(piece, rows.take_queries<kQueryRegisterSteps>(
                          smem.q, first_row,
                          [&](int step, const ptx::Fragment& query) { queries[step] = query; }));
  }

#pragma unroll 1
  for (int block = piece.end_block - 1; block >= first_block; --block) {
    const bool sees = rows.sees(block * kKeyTile);
    keys.await();
    values.request(next);
    if (block > first_block) next = copier.find(piece, block - 1);
    if (sees) {
      rows.scores.clear();
      multiply<kMathType, kDimSteps>(
          rows.scores,
          [&](int step) {
            if constexpr (kQueryRegisterSteps > 0) return queries[step];
            return ptx::load_matrix(smem.q.fragment_address(first_row, step, lane));
          },
          [&](int step, int n) {
            return ptx::load_matrix(smem.k.operand_address(n * kFragmentColumns, step, lane));
          });
    }
    values.await();
    if (block > first_block) keys.request(next);
    if (sees) {
      rows.weigh<false>(block * kKeyTile);
      rows.rescale();
      multiply<kMathType, kKeySteps>(
          rows.out, [&](int step) { return rows.weights(step); },
          [&](int step, int n) {
            return ptx::load_matrix<true>(smem.v.fragment_address(
                step * kFragmentColumns, part * rows.out.kFragments + n, lane));
          });
    }
  }
  rows.store(rows.finish(piece).moved(part * kOwnColumns));
}

extern "C" __global__ void __launch_bounds__(kWarps* kWarpSize, BLOCKS_PER_SM)
    serving_mma(const __grid_constant__ Params params) {
  Storage& smem = ptx::dynamic_shared<Storage>();
  const int warp = ptx::uniform(threadIdx.x / kWarpSize);
  u32 ticket = warp == 0 ? Queue<kCopyAlignment>::claim(params) : 0;
  const Plan& plan = choose_plan<kWarps>(params, smem.plans);
  if (warp == 0) smem.queue.open(plan);
#pragma unroll 1
  for (;;) {
    if (warp == 0) smem.queue.redeem(params, ticket, smem.piece);
    __syncthreads();
    if (!smem.piece.exists()) break;
    compute(params, smem, warp);
    if (warp == 0) ticket = Queue<kCopyAlignment>::claim(params);
    __syncthreads();
  }
  merge_results<kWarps>(params, smem.queue.plan, smem.queue.split_pieces, warp, 1);
}
