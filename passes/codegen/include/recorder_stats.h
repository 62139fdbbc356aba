// Keeps count, total, minimum and maximum per probe.
// For a probe in a loop, lane n of the writer's warp keeps probe n's tally in its registers. It is updated once a chunk
// where batches are kept in lanes, and else once a batch, for all probes at once. Other probes go straight to the slot.
struct __tlt_writer {
  unsigned first, lane;
  bool writes, times;
  unsigned from, until, low, high;
  unsigned long long count, total;
};

__TLT_FUNCTION bool __tlt_times(const __tlt_writer& writer) { return writer.times; }

__TLT_FUNCTION unsigned long long* __tlt_tally_of(const __tlt_launch& launch, const __tlt_writer& writer, unsigned probe) {
  return (unsigned long long*)__tlt_address(launch, writer.first + probe * __TLT_TALLY_RECORDS);
}

template <bool Lanes, unsigned Probes, unsigned... Threads>
__TLT_FUNCTION __tlt_writer __tlt_begin(const __tlt_launch& launch, unsigned thread, unsigned block, __tlt_clocks start) {
  int writer_index = __tlt_writer_index<Lanes ? __TLT_WARP : 1>(__tlt_team<Threads...>(), thread);
  bool writes = __tlt_writer_index<1>(__tlt_team<Threads...>(), thread) >= 0;
  unsigned taken = __tlt_take_slot(launch, block, writer_index, sizeof...(Threads), start);
  unsigned first = taken > __TLT_TIMES ? taken : 0;
  __tlt_start_clocks(launch, writes && first, first, start);
  __tlt_writer writer = {first, thread % __TLT_WARP, writes && first, writes && taken, 0, 0, ~0u, 0, 0, 0};
  for (unsigned some = 0; some < Probes * __TLT_TALLY_RECORDS; some += Lanes ? __TLT_WARP : 1) {
    unsigned record = some + (Lanes ? writer.lane : 0), low = record % __TLT_TALLY_RECORDS ? ~0u : 0;
    __tlt_put(first && record < Probes * __TLT_TALLY_RECORDS, __tlt_address(launch, first + record), low, low, 0, 0);
  }
  if (Lanes) __tlt_warp_sync();
  return writer;
}

__TLT_FUNCTION void __tlt_add(const __tlt_launch& launch, const __tlt_writer& writer, unsigned probe,
                            unsigned long long cycles) {
  if (writer.writes) __tlt_accumulate(__tlt_tally_of(launch, writer, probe), 1, cycles, cycles, cycles);
}

// `lanes` has a bit for each lane whose probe has ended.
__TLT_FUNCTION void __tlt_add_ended(__tlt_writer& writer, unsigned lanes) {
  bool hit = (__TLT_WARP <= 32 || writer.lane < 32) && lanes >> writer.lane & 1;
  unsigned cycles = hit ? writer.until - writer.from : 0;
  writer.count += hit;
  writer.total += cycles;
  writer.low = hit && cycles < writer.low ? cycles : writer.low;
  writer.high = cycles > writer.high ? cycles : writer.high;
}

#if __TLT_WARP == 32
// Adds the cycles that each of the first `iterations` lanes has kept. Every lane calls it.
template <bool InLane>
__TLT_FUNCTION void __tlt_add_lanes(const __tlt_launch& launch, __tlt_writer& writer, unsigned probe, unsigned iterations,
                                  unsigned cycles) {
  unsigned own = writer.lane < iterations ? cycles : 0;
  unsigned long long total = __tlt_warp_sum(own & 0xFFFF) + 0x10000ull * __tlt_warp_sum(own >> 16);
  unsigned low = ~__tlt_warp_max(writer.lane < iterations ? ~cycles : 0), high = __tlt_warp_max(own);
  if (!InLane && writer.writes) __tlt_accumulate(__tlt_tally_of(launch, writer, probe), iterations, total, low, high);
  bool hit = InLane && writer.lane == probe;
  writer.count += hit ? iterations : 0;
  writer.total += hit ? total : 0;
  writer.low = hit && low < writer.low ? low : writer.low;
  writer.high = hit && high > writer.high ? high : writer.high;
}
#endif

// `straight` has a bit for each lane whose probe may be in the slot already. The others save the time of atomics.
__TLT_FUNCTION void __tlt_close(const __tlt_launch& launch, const __tlt_writer& writer, unsigned straight, __tlt_clocks end) {
  __tlt_end_clocks(launch, writer.writes, writer.first, end);
  unsigned long long* tally = __tlt_tally_of(launch, writer, writer.lane);
  bool some = writer.first && writer.count, adds = straight >> writer.lane % 32 & 1;
  if (some && adds) __tlt_accumulate(tally, writer.count, writer.total, writer.low, writer.high);
  __tlt_put(some && !adds, (long long)tally, writer.count, writer.count >> 32, writer.total, writer.total >> 32);
  __tlt_put(some && !adds, (long long)tally + __TLT_RECORD_BYTES, writer.low, 0, writer.high, 0);
  __tlt_seal(launch, writer.writes, writer.first, 0);
}

#define __tlt_keep(probes, straight)          \
  unsigned long long __tlt_since[probes + 1]; \
  const unsigned __tlt_straight = straight
#define __tlt_claim(block, lanes, probes, ...) \
  __tlt_w = __tlt_begin<lanes, probes, __VA_ARGS__>(__tlt_l, __tlt_thread, block, __tlt_started)
#define __tlt_enter(probe, i) __tlt_since[probe] = __tlt_v[i]
#define __tlt_enter_wide(probe, i) __tlt_since[probe] = __tlt_wide(i)
#define __tlt_elapsed(probe, i) (__tlt_v[i] - (unsigned)__tlt_since[probe])
#define __tlt_leave(probe, i) __tlt_add(__tlt_l, __tlt_w, probe, __tlt_elapsed(probe, i))
#define __tlt_leave_wide(probe, i) __tlt_add(__tlt_l, __tlt_w, probe, __tlt_wide(i) - __tlt_since[probe])
#define __tlt_from(probe, i) __tlt_w.from = __tlt_choose(__tlt_w.lane, probe, __tlt_v[i], __tlt_w.from)
#define __tlt_until(probe, i) __tlt_w.until = __tlt_choose(__tlt_w.lane, probe, __tlt_v[i], __tlt_w.until)
#define __tlt_tally(lanes) __tlt_add_ended(__tlt_w, lanes)
#define __tlt_finish() __tlt_close(__tlt_l, __tlt_w, __tlt_straight, __tlt_ended)

// Between these, each lane that kept an iteration is a writer to the slot of lane 0.
#define __tlt_lanes_open(lane, iterations, records)                  \
  const unsigned __tlt_first = __tlt_from_first_lane(__tlt_w.first); \
  const unsigned __tlt_iterations = iterations;                      \
  const __tlt_writer __tlt_as_writer = {__tlt_first, lane, lane < iterations && __tlt_first}
#define __tlt_tally_lanes(probe, from, until, in_lane) \
  __tlt_add_lanes<in_lane>(__tlt_l, __tlt_w, probe, __tlt_iterations, __tlt_v[until] - __tlt_v[from])
#define __tlt_tally_wide_lanes(probe, from, until) __tlt_add(__tlt_l, __tlt_as_writer, probe, __tlt_wide(until) - __tlt_wide(from))
#define __tlt_lanes_close(iterations, records)
