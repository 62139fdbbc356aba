// What the host gives a launch: its slots and its timer. tl_trace/data/record_format.py describes both.

template <unsigned... Threads> struct __tlt_team {
  static constexpr unsigned size = sizeof...(Threads);
};

// Which writer a thread is, counting threads in groups of `Grain`; -1 if none.
template <unsigned Grain, unsigned... Threads>
__TLT_FUNCTION int __tlt_writer_index(__tlt_team<Threads...>, unsigned thread) {
  int index = -1, next = 0;
  ((index = thread / Grain == Threads / Grain ? next : index, ++next), ...);
  return index;
}

__TLT_FUNCTION long long __tlt_address(const __tlt_launch& launch, unsigned record) {
  return launch.records + (long long)record * __TLT_RECORD_BYTES;
}

struct __tlt_clocks {
  unsigned long long cycles, ns;
};

__TLT_FUNCTION __tlt_clocks __tlt_both_clocks() {
  unsigned long long cycles = __tlt_now();
  return {cycles, __tlt_timer(cycles)};
}

__TLT_FUNCTION void __tlt_put_clocks(bool on, long long at, __tlt_clocks read) {
  __tlt_put(on, at, read.cycles, read.cycles >> 32, read.ns, read.ns >> 32);
}

// The row of the buffer that a block records to, if it is below `launch.count`.
__TLT_FUNCTION unsigned __tlt_row(const __tlt_launch& launch, unsigned block) {
  unsigned scaled = block * (unsigned)launch.scale + (unsigned)launch.offset;
  return ((unsigned long long)scaled << 32 | scaled) >> (unsigned)launch.shift;
}

// The number of the first record of a writer's slot.
__TLT_FUNCTION unsigned __tlt_header(const __tlt_launch& launch, unsigned row, int writer_index, unsigned writers) {
  return (row * writers + writer_index) * (unsigned)launch.slot;
}

// A cell has the start, and then the end. Ends spread over the cells, as L2 takes one address's atomics one by one.
__TLT_FUNCTION long long __tlt_cell(const __tlt_launch& launch, unsigned number) {
  return launch.timer + number % __TLT_TIMER_CELLS * __TLT_TIMER_STRIDE;
}

// What a thread is to do at its exit: nothing, or end the launch's timer. A writer with a slot has a larger number.
enum : unsigned { __TLT_IDLE, __TLT_TIMES };

// Starts the launch's timer. Gives one of those two, or else the first record after the header of the writer's slot.
// It has no branch, so that ptxas can put it where the writer waits for a load anyway.
__TLT_FUNCTION unsigned __tlt_take_slot(const __tlt_launch& launch, unsigned block, int writer_index, unsigned writers,
                                        __tlt_clocks start) {
  bool times = (writer_index >= 0) & (launch.timer != 0);
  __tlt_put_wide(times & (writer_index == 0) & (block < __TLT_TIMER_CELLS), launch.timer + block * __TLT_TIMER_STRIDE, start.ns);
  unsigned row = __tlt_row(launch, block), first = __tlt_header(launch, row, writer_index, writers) + __TLT_HEADER_RECORDS;
  return times & (row < (unsigned)launch.count) ? first : times;
}

// The clock picks the cell. A thread's or SM's number would queue behind the epilogue's stores, which a short block feels.
__TLT_FUNCTION void __tlt_end_launch(const __tlt_launch& launch, bool times, __tlt_clocks end) {
  __tlt_raise(times, __tlt_cell(launch, (unsigned)end.cycles / 8) + 8, end.ns);
}

__TLT_FUNCTION void __tlt_start_clocks(const __tlt_launch& launch, bool on, unsigned first, __tlt_clocks start) {
  __tlt_put_clocks(on, __tlt_address(launch, first - __TLT_HEADER_RECORDS), start);
}

__TLT_FUNCTION void __tlt_end_clocks(const __tlt_launch& launch, bool on, unsigned first, __tlt_clocks end) {
  __tlt_put_clocks(on, __tlt_address(launch, first - __TLT_HEADER_RECORDS) + __TLT_RECORD_BYTES, end);
}

__TLT_FUNCTION void __tlt_seal(const __tlt_launch& launch, bool on, unsigned first, unsigned count) {
  long long at = __tlt_address(launch, first - __TLT_HEADER_RECORDS) + 2 * __TLT_RECORD_BYTES;
  __tlt_put(on, at, launch.launch_id, __tlt_sm(), count, 0);
}
