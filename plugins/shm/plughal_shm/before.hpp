// Comes before the C++ that Slang makes. A kernel runs in the user's own process, so a stray index
// or a division that traps must end the launch, and not the process.

#include <setjmp.h>
#include <stddef.h>
#include <stdint.h>

// As `_Progress` in built.py.
struct hal_progress { uint64_t next, fault, index, count; };
enum { HAL_STRAY_INDEX = 1, HAL_STRAY_BYTES, HAL_DIVISION, HAL_QUOTIENT };

static thread_local jmp_buf hal_way_out;
static thread_local hal_progress* hal_current;

[[noreturn, gnu::cold, gnu::noinline]] static void hal_fail(int fault, size_t index, size_t count) {
    if (!__atomic_exchange_n(&hal_current->fault, fault, __ATOMIC_RELAXED))
        hal_current->index = index, hal_current->count = count;
    longjmp(hal_way_out, 1);
}

// -fsanitize calls this in place of a division that would trap. The divisor is 0 or -1.
extern "C" void __ubsan_handle_divrem_overflow(void*, uintptr_t, uintptr_t divisor) {
    hal_fail(divisor ? HAL_QUOTIENT : HAL_DIVISION, 0, 0);
}

// Clang 19 also calls these, despite -fwrapv. The result wraps once they return.
extern "C" void __ubsan_handle_add_overflow(void*, uintptr_t, uintptr_t) {}
extern "C" void __ubsan_handle_sub_overflow(void*, uintptr_t, uintptr_t) {}
extern "C" void __ubsan_handle_mul_overflow(void*, uintptr_t, uintptr_t) {}
extern "C" void __ubsan_handle_negate_overflow(void*, uintptr_t) {}

#define SLANG_BOUND_CHECK(index, count) \
    if ((index) >= (count)) hal_fail(HAL_STRAY_INDEX, index, count);
#define SLANG_BOUND_CHECK_FIXED_ARRAY SLANG_BOUND_CHECK
#define SLANG_BOUND_CHECK_BYTE_ADDRESS(index, size, count) \
    if ((index) > (count) || (size) > (count) - (index)) hal_fail(HAL_STRAY_BYTES, index, count);
