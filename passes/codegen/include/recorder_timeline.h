// Appends batches to the writer's slot, directly or by way of shared memory.
// A thread with no slot has an `end` of __TLT_IDLE or __TLT_TIMES, so one comparison both elects and checks the bound.
struct __tlt_writer {
  unsigned next, end, first;
};

__TLT_FUNCTION bool __tlt_times(const __tlt_writer& writer) { return writer.end != __TLT_IDLE; }

#ifdef __TLT_SHARED
// Dynamic arrays start at one address only if they are aligned alike, so this has the alignment of TileLang's.
#define __TLT_ROOM extern __shared__ __align__(1024) __tlt_record __tlt_room[]
struct alignas(16) __tlt_record {
  unsigned a, b, c, d;
};
#endif

// `shared` is where the block's records start in shared memory, and `stride` how many each writer has there.
template <unsigned... Threads>
__TLT_FUNCTION __tlt_writer __tlt_begin(const __tlt_launch& launch, unsigned thread, unsigned block, unsigned shared,
                                     unsigned stride, __tlt_clocks start) {
  int writer_index = __tlt_writer_index<1>(__tlt_team<Threads...>(), thread);
  unsigned first = __tlt_take_slot(launch, block, writer_index, sizeof...(Threads), start);
  bool on = first > __TLT_TIMES;
  __tlt_start_clocks(launch, on, first, start);
  // The 1 keeps the end of the first writer's share above __TLT_TIMES.
  unsigned next = stride && on ? 1 + shared + writer_index * stride : first;
  return {next, on ? next + (unsigned)launch.capacity : first, first};
}

__TLT_FUNCTION void __tlt_append(const __tlt_launch& launch, const __tlt_writer& writer, unsigned record, unsigned number,
                               unsigned a = 0, unsigned b = 0, unsigned c = 0) {
#ifdef __TLT_SHARED
  __TLT_ROOM;
  if (writer.next < writer.end) __tlt_room[writer.next - 1 + record] = {number, a, b, c};
#else
  __tlt_put(writer.next < writer.end, __tlt_address(launch, writer.next) + record * __TLT_RECORD_BYTES, number, a, b, c);
#endif
}

__TLT_FUNCTION void __tlt_move_on(__tlt_writer& writer, unsigned records) {
  unsigned next = writer.next + records;
  writer.next = next < __TLT_MOST_RECORDS ? next : __TLT_MOST_RECORDS;
}

__TLT_FUNCTION void __tlt_close(const __tlt_launch& launch, const __tlt_writer& writer, __tlt_clocks end) {
  bool on = writer.end > __TLT_TIMES;
  unsigned start = writer.end - (unsigned)launch.capacity, count = writer.next - start;
#ifdef __TLT_SHARED
  __TLT_ROOM;
  __tlt_end_clocks(launch, on, writer.first, end);
  unsigned used = !on ? 0 : count < (unsigned)launch.capacity ? count : (unsigned)launch.capacity;
  if (used) __tlt_copy_out(__tlt_address(launch, writer.first), __tlt_room + start - 1, used);
  __tlt_seal(launch, on, writer.first, count);
#else
  __tlt_end_clocks(launch, on, start, end);
  __tlt_seal(launch, on, start, count);
#endif
  if (on & (writer.next > writer.end)) *(volatile unsigned*)launch.wanted = count;
}

#define __tlt_claim(block, shared, stride, ...) \
  __tlt_w = __tlt_begin<__VA_ARGS__>(__tlt_l, __tlt_thread, block, shared, stride, __tlt_started)
#define __tlt_store(...) __tlt_append(__tlt_l, __tlt_w, __VA_ARGS__)
#define __tlt_advance(records) __tlt_move_on(__tlt_w, records)
#define __tlt_finish() __tlt_close(__tlt_l, __tlt_w, __tlt_ended)

// Between these, __tlt_store is each lane's own, at its place after the cursor of the writer in lane 0.
#define __tlt_lanes_open(lane, iterations, records)                           \
  unsigned __tlt_next = __tlt_from_first_lane(__tlt_w.next) + lane * records; \
  unsigned __tlt_end = __tlt_from_first_lane(__tlt_w.end);                    \
  { const __tlt_writer __tlt_w = {__tlt_next, lane < iterations ? __tlt_end : 0}
#define __tlt_lanes_close(iterations, records) } __tlt_warp_sync(); __tlt_advance(iterations * records)
