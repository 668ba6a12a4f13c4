// Comes before the C++ that Slang makes. A kernel runs in the user's own process, so a stray index
// or a division by zero must end the launch, and not the process.

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

// As `_Progress` in built.py.
struct hal_progress { uint64_t next, fault, index, count; };
enum { HAL_STRAY_INDEX = 1, HAL_STRAY_BYTES, HAL_DIVISION };

static thread_local jmp_buf hal_way_out;
static thread_local hal_progress* hal_current;

[[noreturn, gnu::cold, gnu::noinline]] static void hal_fail(int fault, size_t index, size_t count) {
    if (!__atomic_exchange_n(&hal_current->fault, fault, __ATOMIC_RELAXED))
        hal_current->index = index, hal_current->count = count;
    longjmp(hal_way_out, 1);
}

// -fsanitize=integer-divide-by-zero calls this.
extern "C" void __ubsan_handle_divrem_overflow_abort(void*, void*, void*) {
    hal_fail(HAL_DIVISION, 0, 0);
}

#define SLANG_BOUND_CHECK(index, count) \
    if ((index) >= (count)) hal_fail(HAL_STRAY_INDEX, index, count);
#define SLANG_BOUND_CHECK_FIXED_ARRAY SLANG_BOUND_CHECK
#define SLANG_BOUND_CHECK_BYTE_ADDRESS(index, size, count) \
    if ((index) > (count) || (size) > (count) - (index)) hal_fail(HAL_STRAY_BYTES, index, count);
