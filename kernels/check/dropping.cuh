// Dropout's mask, one weight at a time.
//
// A head's stream comes from the seed by two rounds of SplitMix64. Its low half is the key of
// Philox2x32-10, and its high half is mixed into the counter, which is the query and the key
// without their bit 3. Those two bits then choose 16 of the 64 that come out.
#pragma once
#include "check/plain.cuh"

struct Dropping {
  unsigned long long seed;
  float share;  // 0 keeps every weight
  unsigned least_kept;

  __device__ unsigned long long stream_of(unsigned long long batch, int head) const {
    return mix(mix(seed + kGolden) + (batch << 32) + head + kGolden);
  }

  // What the weight is multiplied by.
  __device__ float gain(unsigned long long stream, unsigned query, unsigned key) const {
    if (share == 0.f) return 1.f;
    unsigned counter[2] = {(query & ~8u) ^ static_cast<unsigned>(stream >> 32), key & ~8u};
    unsigned round_key = stream;
    for (int round = 0; round < 10; ++round, round_key += 0x9e3779b9u) {
      const unsigned long long product = 0xd256d193ull * counter[0];
      counter[0] = static_cast<unsigned>(product >> 32) ^ round_key ^ counter[1];
      counter[1] = product;
    }
    const unsigned level = (query & 8 ? counter[1] : counter[0]) >> (key & 8 ? 16 : 0) & 0xffff;
    return level < least_kept ? 0.f : 1.f / (1.f - share);
  }
};
