// SHA-256, as FIPS 180-4 defines it. A bundle can count on no library that has it.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstdio>
#include <string>
#include <string_view>

namespace serving {

inline std::string sha256(std::string_view message) {
  // The constants are the first 32 bits of the fractions of the first primes' roots.
  std::array<uint32_t, 8> hash;
  std::array<uint32_t, 64> constants;
  for (int prime = 2, found = 0; found < 64; ++prime) {
    int divisor = 2;
    while (prime % divisor) ++divisor;
    if (divisor < prime) continue;
    if (found < 8) hash[found] = uint64_t(std::sqrt(prime) * 0x1p32);
    constants[found++] = uint64_t(std::cbrt(prime) * 0x1p32);
  }
  auto rotate = [](uint32_t x, int bits) { return x >> bits | x << (32 - bits); };
  auto absorb = [&](std::string_view blocks) {
    for (; !blocks.empty(); blocks.remove_prefix(64)) {
      uint32_t w[64] = {};
      for (int i = 0; i < 64; ++i) w[i / 4] = w[i / 4] << 8 | uint8_t(blocks[i]);
      for (int i = 16; i < 64; ++i) {
        const uint32_t x = w[i - 15], y = w[i - 2];
        w[i] = w[i - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[i - 7] +
               (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
      }
      auto [a, b, c, d, e, f, g, h] = hash;
      for (int i = 0; i < 64; ++i) {
        const uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                               ((e & f) ^ (~e & g)) + constants[i] + w[i];
        const uint32_t second =
            (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
        h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
      }
      const uint32_t sums[] = {a, b, c, d, e, f, g, h};
      for (int i = 0; i < 8; ++i) hash[i] += sums[i];
    }
  };
  const size_t whole = message.size() / 64 * 64;
  absorb(message.substr(0, whole));
  std::string tail = std::string(message.substr(whole)) + '\x80';
  tail.resize(tail.size() <= 56 ? 56 : 120);
  for (int shift = 56; shift >= 0; shift -= 8) tail += char(uint64_t(message.size()) * 8 >> shift);
  absorb(tail);
  char digits[65];
  for (int i = 0; i < 8; ++i) std::snprintf(digits + 8 * i, 9, "%08x", hash[i]);
  return digits;
}

}  // namespace serving
