// mbarriers, TMA and cp.async.
#include <algorithm>
#include <cstring>

#include "state.hpp"

namespace emu {
namespace {

struct Mbarrier {
  u32 phase : 1, pending : 15, arrivals : 16;
  int bytes;

  void complete_if_due() {
    if (pending > 0 || bytes != 0) return;
    phase ^= 1;
    pending = arrivals;
  }
};
static_assert(sizeof(Mbarrier) == 8, "it lives in the kernel's own 8 bytes");

Mbarrier& mbarrier_at(void* pointer) {
  auto& barrier = *reinterpret_cast<Mbarrier*>(shared_bytes(shared_address(pointer), 8));
  if (barrier.arrivals == 0xffff) fail("the mbarrier was never initialized");
  return barrier;
}

// As tests/emulator/driver.py writes it.
struct TensorMap {
  u64 address, rank, sizes[5], stride_bytes[4], box_columns, box_rows;
};

constexpr int kElementBytes = 2, kChunkBytes = 16;

struct Box {
  TensorMap map;
  int origin[5];
  u32 shared;

  Box(const void* tensor_map, const int* corner, int rank, const void* pointer)
      : map(*static_cast<const TensorMap*>(tensor_map)), shared(shared_address(pointer)) {
    std::copy_n(corner, 5, origin);
    if (rank != map.rank) fail("a TMA copy of rank %d uses a map of rank %llu", rank, map.rank);
    if (map.address % kChunkBytes || shared % 128) fail("a TMA copy is misaligned");
  }

  u32 row_bytes() const { return map.box_columns * kElementBytes; }
  u32 bytes() const { return map.box_rows * row_bytes(); }

  // Calls visit(shared, global, bytes inside the tensor) for each 16-byte chunk.
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (u32 offset = 0; offset < bytes(); offset += kChunkBytes) {
      const long at[5] = {origin[0] + static_cast<long>(offset % row_bytes() / kElementBytes),
                          origin[1] + static_cast<long>(offset / row_bytes()), origin[2], origin[3],
                          origin[4]};
      bool inside = true;
      u64 address = map.address + at[0] * kElementBytes;
      for (int axis = 0; axis < map.rank; ++axis) {
        inside &= static_cast<u64>(at[axis]) < map.sizes[axis];
        if (axis > 0) address += at[axis] * map.stride_bytes[axis - 1];
      }
      const u64 count =
          inside ? std::min<u64>(kChunkBytes, (map.sizes[0] - at[0]) * kElementBytes) : 0;
      const u32 plain = shared + offset;
      const u32 swizzled = plain ^ (plain >> 7) % (row_bytes() / kChunkBytes) * kChunkBytes;
      visit(shared_bytes(swizzled, kChunkBytes), count ? global_bytes(address, count) : nullptr,
            count);
    }
  }
};

void run(std::vector<Deferred> due) {
  for (auto& work : due) work();
}

}  // namespace

void mbarrier_init(void* barrier, int arrivals) {
  const u32 count = arrivals;
  *reinterpret_cast<Mbarrier*>(shared_bytes(shared_address(barrier), 8)) = {0, count, count, 0};
}

void mbarrier_arrive(void* pointer, int expected_bytes) {
  Mbarrier& barrier = mbarrier_at(pointer);
  if (barrier.pending == 0) fail("one arrival too many on an mbarrier");
  barrier.bytes += expected_bytes;
  --barrier.pending;
  barrier.complete_if_due();
}

void mbarrier_wait(void* pointer, u32 parity) {
  block_while(reinterpret_cast<u32*>(&mbarrier_at(pointer)), 1, parity,
              parity ? "parity 1 of the mbarrier at" : "parity 0 of the mbarrier at",
              shared_address(pointer) - kSharedBase);
}

void send(void* place, const void* value, int bytes, void* barrier) {
  const char* first = static_cast<const char*>(value);
  memset(place, 0xff, bytes);
  when_idle([place, barrier, copy = std::vector(first, first + bytes)] {
    memcpy(place, copy.data(), copy.size());
    static_cast<Mbarrier*>(barrier)->bytes -= copy.size();
    static_cast<Mbarrier*>(barrier)->complete_if_due();
  });
}

void tma_load(void* destination, const void* map, const int* origin, int rank, void* barrier) {
  const Box box(map, origin, rank, destination);
  memset(shared_bytes(box.shared, box.bytes()), 0xff, box.bytes());
  when_idle([box, barrier] {
    box.for_each_chunk([&](char* shared, const char* global, u64 count) {
      memset(shared, 0, kChunkBytes);
      if (count) memcpy(shared, global, count);
      if (!count) global_bytes(box.map.address, 1);  // the hardware reads this, and drops it
    });
    mbarrier_at(barrier).bytes -= box.bytes();
    mbarrier_at(barrier).complete_if_due();
  });
}

void bulk_load(void* destination, const void* source, int bytes, void* barrier) {
  const u64 address = reinterpret_cast<u64>(source);
  if ((shared_address(destination) | address | bytes) % kChunkBytes)
    fail("a bulk copy is misaligned");
  char* to = shared_bytes(shared_address(destination), bytes);
  memset(to, 0xff, bytes);
  when_idle([=] {
    memcpy(to, global_bytes(address, bytes), bytes);
    mbarrier_at(barrier).bytes -= bytes;
    mbarrier_at(barrier).complete_if_due();
  });
}

void tma_store(const void* map, const int* origin, int rank, const void* source) {
  if (*std::min_element(origin, origin + rank) < 0) fail("a TMA store starts at a negative index");
  in_flight().stores.open.push_back([box = Box(map, origin, rank, source)] {
    box.for_each_chunk([](const char* shared, char* global, u64 count) {
      if (count) memcpy(global, shared, count);
    });
  });
}

void bulk_add(float* target, const float* source, int bytes) {
  const u64 address = reinterpret_cast<u64>(target);
  if ((shared_address(source) | address | bytes) % kChunkBytes) fail("a bulk add is misaligned");
  shared_bytes(shared_address(source), bytes);
  global_bytes(address, bytes);
  in_flight().stores.open.push_back([=] {
    for (u32 i = 0; i < bytes / sizeof(float); ++i) target[i] += source[i];
  });
}

void tma_commit() { in_flight().stores.commit(); }
void tma_wait(int pending) { run(in_flight().stores.take(pending)); }

void copy_issue(void* destination, const void* source, bool read) {
  const u64 address = reinterpret_cast<u64>(source);
  if (shared_address(destination) % kChunkBytes || (read && address % kChunkBytes)) {
    fail("a cp.async is misaligned");
  }
  char* to = shared_bytes(shared_address(destination), kChunkBytes);
  const char* from = read ? global_bytes(address, kChunkBytes) : nullptr;
  memset(to, 0xff, kChunkBytes);
  in_flight().copies.open.push_back(
      [to, from] { from ? memcpy(to, from, kChunkBytes) : memset(to, 0, kChunkBytes); });
}

void copy_commit() { in_flight().copies.commit(); }
void copy_wait(int pending) { run(in_flight().copies.take(pending)); }

void copy_arrive(void* barrier) {
  copy_commit();
  when_idle([barrier, copies = in_flight().copies.take(0)] {
    run(copies);
    mbarrier_arrive(barrier, 0);
  });
}

}  // namespace emu
