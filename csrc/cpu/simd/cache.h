// The cache sizes that prefetching assumes. They are the same for every instruction set.
#pragma once

namespace ndsparse::cpu {

constexpr int kCacheLine = 64;
constexpr int kTypicalL2Bytes = 512 << 10, kTypicalL3Bytes = 24 << 20;

}  // namespace ndsparse::cpu
