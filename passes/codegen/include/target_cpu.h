// What the recorder needs of the CPU target. Its blocks run one after another, and a cycle is a nanosecond.
#include <time.h>
#define __TLT_FUNCTION static inline
#define __TLT_WARP 1u
#define __TLT_THREAD(X, Y, Z) 0u

__TLT_FUNCTION unsigned long long __tlt_now() {
  timespec now;
  asm volatile("" ::: "memory");
  clock_gettime(CLOCK_MONOTONIC, &now);
  asm volatile("" ::: "memory");
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

// One clock serves as both, so that a thread that is put to sleep cannot make them disagree.
__TLT_FUNCTION unsigned long long __tlt_timer(unsigned long long now) { return now; }
__TLT_FUNCTION unsigned __tlt_sm() { return 0; }

__TLT_FUNCTION void __tlt_put(bool on, long long at, unsigned a, unsigned b, unsigned c, unsigned d) {
  unsigned record[] = {a, b, c, d};
  if (on) __builtin_memcpy((void*)at, record, sizeof record);
}

__TLT_FUNCTION void __tlt_put_wide(bool on, long long at, unsigned long long value) {
  if (on) *(unsigned long long*)at = value;
}

__TLT_FUNCTION void __tlt_raise(bool on, long long at, unsigned long long value) {
  if (on && *(unsigned long long*)at < value) *(unsigned long long*)at = value;
}

__TLT_FUNCTION void __tlt_publish(long long at, unsigned a, unsigned b, unsigned c) {
  __tlt_put(true, at, a, b, c, 0);
  __atomic_thread_fence(__ATOMIC_SEQ_CST);
}

__TLT_FUNCTION void __tlt_accumulate(unsigned long long* tally, unsigned long long count, unsigned long long total,
                                   unsigned long long low, unsigned long long high) {
  asm volatile("" ::: "memory");
  tally[0] += count;
  tally[1] += total;
  tally[2] = low < tally[2] ? low : tally[2];
  tally[3] = high > tally[3] ? high : tally[3];
}

__TLT_FUNCTION void __tlt_warp_sync() {}

// This target has no packed calls. The host sets this pointer to a function that does the same.
extern "C" {
__attribute__((visibility("default"))) void (*__tlt_acquire)(long long* arguments, long long count) = 0;
}
template <typename Launch, typename... Numbers> __TLT_FUNCTION Launch __tlt_call_acquire(Numbers... numbers) {
  Launch launch{};
  long long arguments[] = {(long long)&launch, numbers...};
  if (__tlt_acquire) __tlt_acquire(arguments, 1 + sizeof...(numbers));
  return launch;
}
#define __tlt_ask(...) __tlt_l = __tlt_call_acquire<__tlt_launch>(__VA_ARGS__)

// A function's kernels share one C function, and each needs a writer of its own.
#define __tlt_scope_begin() {
#define __tlt_scope_end() }
