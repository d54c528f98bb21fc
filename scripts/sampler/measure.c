/* One CPU's thread: reads the TSC over and over, and tallies every gap between two readings. */
#define _GNU_SOURCE
#include "sampler.h"

#include <errno.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FLOOR_PASSES 2000
#define FLOOR_ROUNDS 10
#define CACHE_MISSES_NS 2000

static unsigned bucket_of(uint64_t length)
{
	unsigned shift = (unsigned)(63 - __builtin_clzll(length | 1u << STEP_BITS)) - STEP_BITS;

	return (shift << STEP_BITS) + (unsigned)(length >> shift);
}

uint64_t bucket_start(unsigned bucket)
{
	unsigned shift = bucket >> STEP_BITS ? (bucket >> STEP_BITS) - 1 : 0;

	return (uint64_t)(bucket - (shift << STEP_BITS)) << shift;
}

static struct slot sum(struct slot a, struct slot b)
{
	struct slot longer = a.longest > b.longest ? a : b;

	return (struct slot){a.count + b.count, a.total + b.total, longer.longest, longer.longest_at};
}

/* Doubles the width of a slot, so that the timeline fits a run of any length. */
static void fold(struct tally *tally)
{
	for (unsigned i = 0; i < SLOTS; i++)
		tally->timeline[i] = i < SLOTS / 2 ? sum(tally->timeline[2 * i], tally->timeline[2 * i + 1])
						   : (struct slot){0, 0, 0, 0};
	tally->slot_bits++;
}

static void record(struct tally *tally, uint64_t from, uint64_t length)
{
	uint64_t at = from - tally->start;
	struct slot gap = {1, length, length, at};

	if (tally->all.count < tally->max_events)
		tally->events[tally->all.count] = (struct event){at, length};
	while (at >> tally->slot_bits >= SLOTS)
		fold(tally);
	tally->timeline[at >> tally->slot_bits] = sum(tally->timeline[at >> tally->slot_bits], gap);
	tally->histogram[bucket_of(length)]++;
	tally->all = sum(tally->all, gap);
}

static int in_phase(struct sampler *sampler, enum phase phase)
{
	return atomic_load_explicit(&sampler->phase, memory_order_relaxed) == (int)phase;
}

/*
 * Returns the time from which to measure the next gap, so that our own bookkeeping does not count as an interruption.
 * A pause longer than `allowance` must be a real interruption: then returns `since`, and the next pass counts it.
 */
static uint64_t resume(uint64_t since, uint64_t allowance)
{
	uint64_t now;

	__builtin_ia32_lfence();
	now = ticks();
	return now - since > allowance ? since : now;
}

static void spin(struct sampler *sampler, struct tally *tally)
{
	const int64_t threshold = (int64_t)tally->threshold;
	const uint64_t allowance = 10 * tally->floor + (uint64_t)(CACHE_MISSES_NS * sampler->request.ticks_per_ns);
	uint64_t samples = 0, last = ticks(), now;

	for (now = last; in_phase(sampler, WAIT); now = ticks())
		last = now;
	tally->start = last = resume(last, allowance);
	do {
		now = ticks();
		if (__builtin_expect((int64_t)(now - last) >= threshold, 0)) {
			record(tally, last, now - last);
			now = resume(now, allowance);
		}
		last = now;
		samples++;
	} while (in_phase(sampler, MEASURE));
	/* Count an interruption that came between the last reading and the end of the run. */
	now = ticks();
	if ((int64_t)(now - last) >= threshold && now - last > allowance)
		record(tally, last, now - last);
	tally->elapsed = now - tally->start;
	tally->samples = samples;
}

static int ascending(const void *a, const void *b)
{
	return (*(const uint64_t *)a > *(const uint64_t *)b) - (*(const uint64_t *)a < *(const uint64_t *)b);
}

/* The shortest gap that the loop itself cannot cause: twice the 99th percentile of a pass, in the quietest round. */
static uint64_t find_floor(void)
{
	uint64_t passes[FLOOR_PASSES], best = UINT32_MAX;

	for (int round = 0; round < FLOOR_ROUNDS; round++) {
		uint64_t last = ticks();

		for (int i = 0; i < FLOOR_PASSES; i++) {
			passes[i] = ticks() - last;
			last += passes[i];
		}
		qsort(passes, FLOOR_PASSES, sizeof(*passes), ascending);
		if (passes[FLOOR_PASSES * 99 / 100] < best)
			best = passes[FLOOR_PASSES * 99 / 100];
	}
	return 2 * best + 1;
}

/* Runs on the measured CPU, so that the pages come from its node. memset faults them in before the loop starts. */
static struct tally *new_tally(const struct request *request)
{
	size_t size = sizeof(struct tally) + request->events * sizeof(struct event);
	struct tally *tally = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (tally == MAP_FAILED)
		return NULL;
	memset(tally, 0, size);
	tally->max_events = request->events;
	tally->floor = find_floor();
	tally->threshold = request->threshold > tally->floor ? request->threshold : tally->floor;
	return tally;
}

static const char *prepare(struct sampler *sampler)
{
	struct sched_param priority = {.sched_priority = sampler->request.fifo_priority};

	if (priority.sched_priority && sched_setscheduler(0, SCHED_FIFO, &priority))
		return "take a real-time priority";
	sampler->tally = new_tally(&sampler->request);
	return sampler->tally ? NULL : "allocate memory";
}

void *measure(void *argument)
{
	struct sampler *sampler = argument;

	sampler->failed_to = prepare(sampler);
	sampler->error = errno;
	atomic_store(&sampler->tid, (int)syscall(SYS_gettid));
	if (sampler->failed_to)
		return NULL;
	spin(sampler, sampler->tally);
	/* Keep spinning: going idle would restart the tick before the caller has read the kernel's counters. */
	while (in_phase(sampler, LINGER))
		;
	return NULL;
}
