// The types of the generated table, and lookup in it, as attntune/dispatch/lookup.py does it.
// Nothing here needs a GPU.
#pragma once
#include <array>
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

// The GPU's kernels that serve one variant. `tuned` is in order.
struct Route {
  Variant variant;
  Span<int> tuned, fallbacks, causal_fallbacks;
};

struct Entry {
  Problem key;
  std::array<i64, 4> place;
  int kernel;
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

enum class Match { kExact, kNearest, kDefault, kNone };

struct Choice {
  Match match = Match::kNone;
  const Kernel* kernel = nullptr;
  const Entry* entry = nullptr;
};

inline auto kind_of(const Problem& key) {
  const Dtype cache = key.kv_dtype == key.dtype ? Dtype::kBf16 : key.kv_dtype;
  return std::tuple(key.decode(), key.head_dim, key.value_dim, key.causal, key.ragged(), key.window,
                    key.cached, key.fp16_accumulate, cache, key.softcap, key.alibi);
}

inline std::array<i64, 4> place_of(const Problem& key) {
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

  bool operator<(const Neighbour& other) const {
    return std::tie(distance, inexact, entry) <
           std::tie(other.distance, other.inexact, other.entry);
  }
};

// Nearest first.
inline std::vector<Neighbour> neighbours_of(const Problem& key, const Table& table,
                                            const Route& route) {
  const auto kind = kind_of(key);
  const auto place = place_of(key);
  std::vector<Neighbour> near;
  for (const Entry& entry : table.entries) {
    const Problem& other = entry.key;
    if (kind_of(other) != kind) continue;
    const int differences = (other.dtype != key.dtype) + (other.page_size != key.page_size) +
                            (other.sinks != key.sinks);
    i64 distance = differences * kOctave / 4;
    for (std::size_t i = 0; i < place.size(); ++i) distance += std::abs(place[i] - entry.place[i]);
    if (distance <= kMaxDistance &&
        std::binary_search(route.tuned.begin(), route.tuned.end(), entry.kernel)) {
      near.push_back({distance, !(other == key), &entry});
    }
  }
  const auto kept = near.begin() + std::min<i64>(near.size(), kNeighbours);
  std::partial_sort(near.begin(), kept, near.end());
  near.erase(kept, near.end());
  return near;
}

inline Choice look_up(const Table& table, const Problem& problem, i64 sm_count) {
  const Variant variant = problem.variant();
  const Route* route =
      std::find_if(table.routes.begin(), table.routes.end(),
                   [&](const Route& each) { return each.variant.fields() == variant.fields(); });
  if (route == table.routes.end()) return {};

  const Problem key = problem.key();
  Choice best;
  i64 best_score = 0;
  auto offer = [&](i64 handicap, Choice choice) {
    const i64 score = handicap + log_estimate(choice.kernel->rule, key, sm_count);
    if (!best.kernel || score < best_score) best = choice, best_score = score;
  };
  for (const auto& [distance, inexact, entry] : neighbours_of(key, table, *route)) {
    const Choice choice = {inexact ? Match::kNearest : Match::kExact, &table.kernels[entry->kernel],
                           entry};
    if (!inexact && table.gpu.sm_count == sm_count) return choice;
    offer(distance / kDistancePerHandicap, choice);
  }
  for (const int kernel : key.causal ? route->causal_fallbacks : route->fallbacks) {
    offer(kStandardHandicap, {Match::kDefault, &table.kernels[kernel], nullptr});
  }
  return best;
}

}  // namespace attntune
