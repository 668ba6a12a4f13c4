// Comes after the C++ that Slang makes. Each thread calls it, and takes workgroups `step` at a time.

extern "C" [[gnu::visibility("default")]] void hal_run(
    const char* given, const uint32_t* groups, uint64_t step, hal_progress* progress
) {
    hal_current = progress;
    if (setjmp(hal_way_out)) return;
    uint64_t width = groups[0], total = width * groups[1] * groups[2];
    while (!__atomic_load_n(&progress->fault, __ATOMIC_RELAXED)) {
        uint64_t at = __atomic_fetch_add(&progress->next, step, __ATOMIC_RELAXED);
        if (at >= total) return;
        for (uint64_t stop = total - at < step ? total : at + step; at < stop;) {
            uint64_t row = at / width, first = at % width;
            uint64_t count = width - first < stop - at ? width - first : stop - at;
            hal_main(given, first, first + count, row % groups[1], row / groups[1]);
            at += count;
        }
    }
}
