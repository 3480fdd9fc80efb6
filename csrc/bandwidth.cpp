// The memory-bandwidth ceiling: how fast THREADS threads can copy, counting the bytes read and the bytes written.
//
//     bandwidth THREADS BYTES...
//
// Prints BYTES:GB/s for each size of working set. The figure is the best of several ways to copy, because ordinary
// stores win inside the caches and streaming stores outside them.

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include <sys/mman.h>
#ifdef __AVX__
#include <immintrin.h>
#endif

namespace {

using Clock = std::chrono::steady_clock;
using Line = std::uint64_t __attribute__((vector_size(64)));
using Copy = void (*)(Line*, const Line*, std::size_t);

constexpr std::size_t kHugePage = 2 << 20;
constexpr std::size_t kBytesPerTrial = 128 << 20;
constexpr int kTrials = 4;

void copy_with_libc(Line* target, const Line* source, std::size_t lines) {
    std::memcpy(target, source, lines * sizeof(Line));
}

void copy_with_vectors(Line* target, const Line* source, std::size_t lines) {
    for (std::size_t i = 0; i < lines; ++i) target[i] = ~source[i];  // the complement keeps this from becoming memcpy
}

#ifdef __AVX__
void copy_streaming(Line* target, const Line* source, std::size_t lines) {
    auto* to = reinterpret_cast<__m256i*>(target);
    auto* from = reinterpret_cast<const __m256i*>(source);
    for (std::size_t i = 0; i < 2 * lines; ++i) _mm256_stream_si256(to + i, _mm256_load_si256(from + i));
    _mm_sfence();
}
constexpr Copy kCopies[] = {copy_with_libc, copy_with_vectors, copy_streaming};
#else
constexpr Copy kCopies[] = {copy_with_libc, copy_with_vectors};
#endif

Line* allocate(std::size_t lines) {
    std::size_t bytes = (lines * sizeof(Line) / kHugePage + 1) * kHugePage;
    void* memory = std::aligned_alloc(kHugePage, bytes);
    if (!memory) {
        std::perror("bandwidth");
        std::exit(1);
    }
#ifdef MADV_HUGEPAGE
    madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return static_cast<Line*>(std::memset(memory, 1, bytes));
}

double best_rate(int threads, std::size_t bytes) {
    const std::size_t lines = std::max<std::size_t>(1, bytes / 2 / threads / sizeof(Line));
    const std::size_t moved = 2 * threads * lines * sizeof(Line);
    const std::size_t repeats = std::max<std::size_t>(1, kBytesPerTrial / moved);
    std::vector<Clock::time_point> marks;  // each trial's start and end
    std::barrier together(threads, [&]() noexcept { marks.push_back(Clock::now()); });

    auto work = [&] {
        Line *source = allocate(lines), *target = allocate(lines);
        for (Copy copy : kCopies) {
            for (int trial = 0; trial < kTrials; ++trial) {
                together.arrive_and_wait();
                for (std::size_t i = 0; i < repeats; ++i) {
                    copy(target, source, lines);
                    asm volatile("" : : "r"(target) : "memory");
                }
                together.arrive_and_wait();
            }
        }
        std::free(source);
        std::free(target);
    };
    std::vector<std::thread> pool;
    for (int i = 0; i < threads; ++i) pool.emplace_back(work);
    for (auto& thread : pool) thread.join();

    auto fastest = Clock::duration::max();
    for (std::size_t i = 0; i < marks.size(); i += 2) fastest = std::min(fastest, marks[i + 1] - marks[i]);
    return moved * repeats / std::chrono::duration<double>(fastest).count() / 1e9;
}

}  // namespace

int main(int argc, char** argv) {
    const int threads = argc > 2 ? std::atoi(argv[1]) : 0;
    if (threads < 1) {
        std::fputs("usage: bandwidth THREADS BYTES...\n", stderr);
        return 2;
    }
    for (int i = 2; i < argc; ++i) std::printf("%s:%.1f\n", argv[i], best_rate(threads, std::strtoull(argv[i], 0, 10)));
}
