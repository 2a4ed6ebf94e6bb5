// The types of the generated table, and lookup in it, as attntune/dispatch/lookup.py does it.
// Nothing here needs a GPU.
#pragma once
#include <array>
#include <limits>
#include <string_view>
#include <vector>

#include "estimate.hpp"

namespace attntune {

template <class T>
struct Span {
  const T* first;
  std::size_t size;

  const T* begin() const { return first; }
  const T* end() const { return first + size; }
  const T& operator[](std::size_t index) const { return first[index]; }
};

struct Cubin {
  const char *file, *symbol;
  std::uint32_t crc32;
};

struct Box {
  unsigned rows, columns;  // zeros unless the kernel takes tensor maps
};

struct Kernel {
  const char* config;
  int cubin;
  unsigned threads, smem_bytes;
  Rule rule;
  Box q_box, kv_box, out_box;
  i64 alignment_bytes;
  bool dependent_launch;
};

// The kernel with which an entry that has a max_error serves another variant than its own.
struct Capped {
  int entry, kernel;
};

// The GPU's kernels that serve one variant. `tuned` is in order. No fallback has failed its check.
struct Route {
  Variant variant;
  Span<int> tuned, fallbacks, causal_fallbacks;
  Span<Capped> capped;
  Span<int> exact_only;  // entries whose config has failed on another problem
};

constexpr int kNoKernel = -1;
constexpr double kNoCap = std::numeric_limits<double>::infinity();

struct Entry {
  Problem key;
  std::array<i64, 4> position;
  int kernel;  // kNoKernel if its config has failed, and only its cap is left
  double max_error;
  bool stale;
  const char* study;
};

struct Gpu {
  std::string_view name;
  int compute_capability;  // such as 90
  i64 sm_count;

  bool operator==(const Gpu& other) const {
    return name == other.name && compute_capability == other.compute_capability &&
           sm_count == other.sm_count;
  }
};

struct Table {
  Gpu gpu;
  Span<Cubin> cubins;
  Span<Kernel> kernels;
  Span<Route> routes;
  Span<Entry> entries;
  int mask_cubin;  // that of pack_mask, with index_mask's next; kNoKernel if no route has a mask
};

// That of the GPU's own kind, else the first of its architecture, else null.
inline const Table* table_for(Span<Table> tables, const Gpu& gpu) {
  const Table* found = nullptr;
  for (const Table& table : tables) {
    if (table.gpu == gpu) return &table;
    if (!found && table.gpu.compute_capability == gpu.compute_capability) found = &table;
  }
  return found;
}

// kUnsafe: every config that the problem could get has failed its check, or may exceed its cap.
enum class Match { kExact, kNearest, kDefault, kNone, kUnsafe };

struct Choice {
  Match match = Match::kNone;
  const Kernel* kernel = nullptr;
  const Entry* entry = nullptr;
};

inline auto kind_of(const Problem& key) {
  const Dtype cache = key.kv_dtype == key.dtype ? Dtype::kBf16 : key.kv_dtype;
  const bool ragged = key.ragged() && !key.decode();  // a decode's configs suit either form
  return std::tuple(key.decode(), key.head_dim, key.value_dim, key.causal, ragged, key.cached,
                    key.fp16_accumulate, cache, key.features & ~kConfigSharingFeatures);
}

inline std::array<i64, 4> position_of(const Problem& key) {
  auto doublings = [](i64 number, int most) {
    return fixed_log2(std::min(number, i64{1} << most));
  };
  const i64 group = fixed_log2(key.group()) / 4, keys = doublings(key.keys_seen(), 15);
  if (key.decode()) {
    return {fixed_log2(key.seqlen), keys / 4, doublings(key.batch * key.kv_heads, 10) / 2, group};
  }
  const i64 rows = (key.ragged() ? key.tokens : key.batch * key.seqlen) * key.heads;
  return {doublings(key.seqlen, 12) / 2, keys / 2, doublings(rows, 20) / 2, group};
}

struct Neighbour {
  i64 distance;
  bool inexact;
  const Entry* entry;
  int kernel;  // kNoKernel if there is none to offer: only its cap counts

  bool operator<(const Neighbour& other) const {
    return std::tie(distance, inexact, entry) <
           std::tie(other.distance, other.inexact, other.entry);
  }
};

inline int kernel_for(const Route& route, const Entry& entry, int index) {
  if (std::binary_search(route.tuned.begin(), route.tuned.end(), entry.kernel)) return entry.kernel;
  for (const Capped& capped : route.capped) {
    if (capped.entry == index) return capped.kernel;
  }
  return kNoKernel;
}

// Nearest first.
inline std::vector<Neighbour> neighbours_of(const Problem& key, const Problem& sized,
                                            const Table& table, const Route& route, bool borrowed) {
  const auto kind = kind_of(key);
  const auto position = position_of(sized);
  std::vector<Neighbour> near;
  for (const Entry& entry : table.entries) {
    const Problem& other = entry.key;
    if (kind_of(other) != kind) continue;
    const int differences = (other.dtype != key.dtype) + (other.page_size != key.page_size) +
                            (other.features != key.features);
    i64 distance = differences * kOctave / 4;
    for (std::size_t i = 0; i < position.size(); ++i) {
      distance += std::abs(position[i] - entry.position[i]);
    }
    const int index = int(&entry - table.entries.begin()), kernel = kernel_for(route, entry, index);
    if (distance > kMaxDistance || (kernel == kNoKernel && entry.kernel != kNoKernel)) continue;
    const bool inexact = !(other == key);
    const bool barred = (inexact || borrowed) &&
                        std::binary_search(route.exact_only.begin(), route.exact_only.end(), index);
    near.push_back({distance, inexact, &entry, barred ? kNoKernel : kernel});
  }
  std::sort(near.begin(), near.end());
  return near;
}

// The max_error of the nearest entry. Among equally near ones, the tightest.
inline double cap_of_nearest(const std::vector<Neighbour>& near) {
  double cap = kNoCap;
  for (const Neighbour& each : near) {
    if (each.distance != near[0].distance || each.inexact != near[0].inexact) break;
    cap = std::min(cap, each.entry->max_error);
  }
  return cap;
}

inline Choice look_up(const Table& table, const Problem& problem, const Gpu& gpu) {
  const Variant variant = problem.variant();
  const Route* route =
      std::find_if(table.routes.begin(), table.routes.end(),
                   [&](const Route& each) { return each.variant.fields() == variant.fields(); });
  if (route == table.routes.end()) return {};

  const Problem key = problem.key();
  // A key without an entry of its own gets the same choice as all of its size class.
  const bool borrowed = !(table.gpu == gpu);
  std::vector<Neighbour> near = neighbours_of(key, key, table, *route, borrowed);
  const bool tuned = !near.empty() && !near[0].inexact;
  const Problem sized = tuned ? key : key.size_class();
  if (!tuned) near = neighbours_of(key, sized, table, *route, borrowed);
  const double cap = cap_of_nearest(near);
  Choice best = {Match::kUnsafe};
  i64 best_score = 0, offered = 0;
  auto offer = [&](i64 handicap, Choice choice) {
    const i64 score = handicap + log_estimate(choice.kernel->rule, sized, gpu.sm_count);
    if (!best.kernel || score < best_score) best = choice, best_score = score;
  };
  // A server's step takes the nearest one that was tuned, unless it has an entry of its own.
  const bool is_step = cap == kNoCap && !key.decode() && key.ragged() && key.page_size &&
                       table.gpu.sm_count == gpu.sm_count;
  for (const auto& [distance, inexact, entry, kernel] : near) {
    if (!is_step || distance > kStepDistance) break;
    if (kernel != kNoKernel && entry->key.heads == key.heads && entry->key.kv_heads == key.kv_heads)
      return {inexact ? Match::kNearest : Match::kExact, &table.kernels[kernel], entry};
  }
  for (const auto& [distance, inexact, entry, kernel] : near) {
    if (kernel == kNoKernel || entry->max_error > cap) continue;
    const Choice choice = {inexact ? Match::kNearest : Match::kExact, &table.kernels[kernel],
                           entry};
    if (cap != kNoCap || (!inexact && table.gpu.sm_count == gpu.sm_count)) return choice;
    offer(distance / kDistancePerHandicap, choice);
    if (++offered == kNeighbours) break;
  }
  if (cap != kNoCap) return best;
  for (const int kernel : key.causal ? route->causal_fallbacks : route->fallbacks) {
    offer(may_have_any_length(sized) ? 0 : kStandardHandicap,
          {Match::kDefault, &table.kernels[kernel], nullptr});
  }
  return best;
}

}  // namespace attntune
