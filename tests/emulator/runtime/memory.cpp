// Global and shared memory. Both end at a page that faults, and start as NaN.
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>
#include <map>

#include "state.hpp"

namespace emu {
namespace {

constexpr size_t kFenceBytes = 1 << 20;  // wider than any tile's stride in the tests
constexpr size_t kMaxSharedBytes = 256 << 10;
constexpr char kGarbage = static_cast<char>(0xff);

size_t round_up(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

// Usable pages between two fences.
char* map_fenced(size_t usable) {
  void* region = mmap(nullptr, usable + 2 * kFenceBytes, PROT_NONE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  char* start = static_cast<char*>(region) + kFenceBytes;
  mprotect(start, usable, PROT_READ | PROT_WRITE);
  return start;
}

struct Allocation {
  char* pages;
  size_t page_bytes, size;
};

std::map<u64, Allocation> allocations;
std::map<u64, u64> adopted;  // from the start of another allocator's block to its end
char* shared;
u32 shared_size;

}  // namespace

extern "C" u64 emu_allocate(size_t size) {
  const size_t page_bytes = round_up(size, getpagesize());
  char* pages = map_fenced(page_bytes);
  memset(pages, kGarbage, page_bytes);
  const u64 address = reinterpret_cast<u64>(pages + page_bytes - round_up(size, 16));
  allocations[address] = {pages, page_bytes, size};
  return address;
}

extern "C" void emu_free(u64 address) {
  const Allocation allocation = allocations.at(address);
  munmap(allocation.pages - kFenceBytes, allocation.page_bytes + 2 * kFenceBytes);
  allocations.erase(address);
}

// Lets kernels use host memory that has no fences. Its owner never says when it frees a block, so
// one is forgotten when another overlaps it.
extern "C" void emu_adopt(u64 address, size_t size) {
  auto first = adopted.lower_bound(address);
  if (first != adopted.begin() && std::prev(first)->second > address) --first;
  adopted.erase(first, adopted.lower_bound(address + size));
  adopted[address] = address + size;
}

// A plain store can miss the fences and land in the rest of an allocation's pages.
void check_margins() {
  for (const auto& [address, allocation] : allocations) {
    char* start = reinterpret_cast<char*>(address);
    for (char* p = allocation.pages; p < allocation.pages + allocation.page_bytes; ++p) {
      if (p == start) p += allocation.size;
      if (p == allocation.pages + allocation.page_bytes || *p == kGarbage) continue;
      memset(allocation.pages, kGarbage, start - allocation.pages);
      fail("wrote out of bounds, at byte %td of an allocation of %zu", p - start, allocation.size);
    }
  }
}

char* global_bytes(u64 address, u64 count) {
  auto found = allocations.upper_bound(address);
  if (found == allocations.begin() ||
      (--found, address + count > found->first + found->second.size)) {
    const auto next = adopted.upper_bound(address);
    if (next == adopted.begin() || address + count > std::prev(next)->second) {
      fail("out of bounds in global memory, at %#llx", address);
    }
  }
  return reinterpret_cast<char*>(address);
}

char* shared_of(u32 rank) {
  static char* pages[kMaxCluster];
  if (!pages[rank]) pages[rank] = map_fenced(kMaxSharedBytes);
  return pages[rank] + kMaxSharedBytes - round_up(shared_size, kSharedBase);
}

void clear_shared(u32 size, u32 blocks) {
  shared_size = size;
  for (u32 rank = 0; rank < blocks; ++rank) memset(shared_of(rank), kGarbage, size);
}

void use_shared_of(u32 rank) { shared = shared_of(rank); }

u32 shared_address(const void* pointer) {
  const auto offset = static_cast<const char*>(pointer) - shared;
  if (offset < 0 || offset >= shared_size) fail("%p is not in shared memory", pointer);
  return kSharedBase + offset;
}

char* shared_bytes(u32 address, u32 count) {
  if (address < kSharedBase || address - kSharedBase + count > shared_size) {
    fail("out of bounds in shared memory: %u bytes at %u, of %u", count, address - kSharedBase,
         shared_size);
  }
  return shared + (address - kSharedBase);
}

}  // namespace emu
