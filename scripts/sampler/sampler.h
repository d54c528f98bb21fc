/* What the controlling thread and a measuring thread share. Times are in TSC ticks unless a name says otherwise. */
#ifndef SAMPLER_H
#define SAMPLER_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <sys/types.h>

#define MAX_CPUS 16384
/* Alignment against false sharing. It spans two cache lines, since the prefetcher fetches lines in pairs. */
#define CACHE_LINE_PAIR 128
/* The histogram has 2^STEP_BITS buckets for each power of two: a percentile is right to within 1 %. */
#define STEP_BITS 7
#define BUCKETS ((64 - STEP_BITS + 1) << STEP_BITS)
#define SLOTS 256

enum phase { WAIT, MEASURE, LINGER, LEAVE };

struct slot {
	uint64_t count, total, longest, longest_at;
};

struct event {
	uint64_t at, length;
};

/* One CPU's results. A tally never grows, and only the measuring thread touches it until that thread is joined. */
struct tally {
	uint64_t floor, threshold, start, elapsed, samples;
	struct slot all;
	unsigned slot_bits;
	struct slot timeline[SLOTS];
	uint64_t histogram[BUCKETS];
	uint64_t max_events;
	struct event events[];
};

struct request {
	uint64_t threshold, events;
	int fifo_priority;
	double ticks_per_ns;
};

/* The TSC and CLOCK_MONOTONIC_RAW at one moment. */
struct clocks {
	uint64_t tsc, ns;
};

struct sampler {
	/* The only shared memory that the loop reads. Nothing writes to this cache line between MEASURE and LINGER. */
	_Alignas(CACHE_LINE_PAIR) atomic_int phase;
	/* The thread sets this last, once it is ready to spin or has failed. */
	atomic_int tid;
	int cpu, started, error;
	const char *failed_to;
	struct request request;
	struct tally *tally;
	pthread_t thread;
};

static inline uint64_t ticks(void)
{
	return __builtin_ia32_rdtsc();
}

void *measure(void *sampler);
uint64_t bucket_start(unsigned bucket);
void print_tally(int cpu, const struct tally *tally, double ticks_per_ns, struct clocks first, struct clocks last);

#endif
