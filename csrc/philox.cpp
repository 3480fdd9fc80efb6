// fastreg's random stream, stated in scalar C++ that shares nothing with the kernels. Tests load it with ctypes.
//
// The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw 2011, "Parallel Random Numbers: As Easy as 1, 2, 3").

#include <bit>
#include <cmath>
#include <cstdint>
#include <numbers>

using std::uint32_t, std::uint64_t;

// Replaces the four words of a counter with their block of random bits.
extern "C" void philox(uint32_t words[4], uint32_t key_low, uint32_t key_high) {
    for (int round = 0; round < 10; ++round) {
        const uint64_t first = uint64_t{0xD2511F53} * words[0], second = uint64_t{0xCD9E8D57} * words[2];
        words[0] = uint32_t(second >> 32) ^ words[1] ^ key_low;
        words[1] = uint32_t(second);
        words[2] = uint32_t(first >> 32) ^ words[3] ^ key_high;
        words[3] = uint32_t(first);
        key_low += 0x9E3779B9;
        key_high += 0xBB67AE85;
    }
}

// The stream as one sequence of words: four for each block, whose number is the counter.
static uint32_t word(uint64_t seed, uint64_t position) {
    const uint64_t block = position / 4;
    uint32_t words[4] = {uint32_t(block), uint32_t(block >> 32), 0, 0};
    philox(words, uint32_t(seed), uint32_t(seed >> 32));
    return words[position % 4];
}

// Whether dropout with probability p keeps each of `count` elements. Two neighbours share a word.
extern "C" void masks(uint64_t seed, double p, uint64_t count, bool* kept) {
    const double threshold = std::fmin(std::nearbyint(std::ldexp(p, 32)), UINT32_MAX);
    for (uint64_t element = 0; element < count; ++element)
        kept[element] = std::rotl(word(seed, element / 2), element % 2 ? 16 : 0) >= threshold;
}

// The standard normal of each of `count` elements, by Box and Muller's method. Two neighbours share two words.
extern "C" void normals(uint64_t seed, uint64_t count, double* values) {
    for (uint64_t element = 0; element < count; ++element) {
        const uint64_t pair = element - element % 2;
        const double radius = std::sqrt(-2 * std::log(std::ldexp(word(seed, pair) + 0.5, -32)));
        const double angle = 2 * std::numbers::pi * std::ldexp(word(seed, pair + 1), -32);
        values[element] = radius * (element % 2 ? std::sin(angle) : std::cos(angle));
    }
}
