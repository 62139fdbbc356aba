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

struct __tlt_slot {
  unsigned header;  // the number of its first record
  bool traced;
};

// It has no branch, so that ptxas can put it where the writer waits for a load anyway.
__TLT_FUNCTION __tlt_slot __tlt_slot_of(const __tlt_launch& launch, unsigned block, int writer_index, unsigned writers) {
  unsigned scaled = block * (unsigned)launch.scale + (unsigned)launch.offset, shift = launch.shift;
  unsigned row = scaled >> (shift & 31) | scaled << (-shift & 31);
  bool traced = (writer_index >= 0) & (row < (unsigned)launch.count);
  return {(row * writers + writer_index) * (unsigned)launch.slot, traced};
}

// At the end the SMs spread over the timer's cells, since L2 takes the atomics of one address one after another.
__TLT_FUNCTION long long __tlt_timer_word(const __tlt_launch& launch, bool ends, unsigned block) {
  unsigned cell = __tlt_sm() % __TLT_TIMER_CELLS;
  return launch.timer + ((ends ? cell : block) * __TLT_TIMER_STRIDE + ends * 8u);
}

// The first record after the header of a writer's slot, or 0 if it is not to record.
__TLT_FUNCTION unsigned __tlt_take_slot(const __tlt_launch& launch, unsigned block, int writer_index, unsigned writers,
                                        bool writes, __tlt_clocks start) {
  __tlt_slot slot = __tlt_slot_of(launch, block, writer_index, writers);
  __tlt_put_clocks(slot.traced & writes, __tlt_address(launch, slot.header), start);
  bool times = (writer_index == 0) & writes & (block < __TLT_TIMER_CELLS) & (launch.timer != 0);
  __tlt_raise(times, __tlt_timer_word(launch, false, block), start.ns);
  return slot.traced ? slot.header + __TLT_HEADER_RECORDS : 0;
}

// Every writer of every block calls this, traced or not.
__TLT_FUNCTION void __tlt_end_launch(const __tlt_launch& launch, bool is_writer, __tlt_clocks end) {
  __tlt_raise(is_writer & (launch.timer != 0), __tlt_timer_word(launch, true, 0), end.ns);
}

__TLT_FUNCTION void __tlt_end_clocks(const __tlt_launch& launch, bool on, unsigned first, __tlt_clocks end) {
  __tlt_put_clocks(on, __tlt_address(launch, first - __TLT_HEADER_RECORDS) + __TLT_RECORD_BYTES, end);
}

__TLT_FUNCTION void __tlt_seal(const __tlt_launch& launch, bool on, unsigned first, unsigned count) {
  long long at = __tlt_address(launch, first - __TLT_HEADER_RECORDS) + 2 * __TLT_RECORD_BYTES;
  __tlt_put(on, at, launch.launch_id, __tlt_sm(), count, 0);
}
