/* A CPU's tally as one line of JSON, in nanoseconds. */
#include "sampler.h"

#include <inttypes.h>
#include <stdio.h>

static void print_histogram(const struct tally *tally, double rate)
{
	const char *comma = "";

	printf(",\"histogram\":[");
	for (unsigned i = 0; i < BUCKETS; i++)
		if (tally->histogram[i]) {
			printf("%s[%.0f,%" PRIu64 "]", comma, (double)bucket_start(i) / rate, tally->histogram[i]);
			comma = ",";
		}
	printf("]");
}

static void print_timeline(const struct tally *tally, double rate)
{
	const char *comma = "";

	printf(",\"timeline\":[");
	for (uint64_t i = 0; i < SLOTS; i++) {
		const struct slot *slot = &tally->timeline[i];

		if (slot->count) {
			printf("%s[%.0f,%" PRIu64 ",%.0f,%.0f]", comma, (double)(i << tally->slot_bits) / rate,
			       slot->count, (double)slot->longest / rate, (double)slot->longest_at / rate);
			comma = ",";
		}
	}
	printf("]");
}

static void print_events(const struct tally *tally, double rate)
{
	printf(",\"events\":[");
	for (uint64_t i = 0; i < tally->all.count && i < tally->max_events; i++)
		printf("%s[%.0f,%.0f]", i ? "," : "", (double)tally->events[i].at / rate,
		       (double)tally->events[i].length / rate);
	printf("]");
}

/* The rate from the start is too coarse to place a gap late in a long run, so this uses the whole run's rate. */
static uint64_t clock_at(uint64_t tsc, struct clocks first, struct clocks last)
{
	double share = (double)(int64_t)(tsc - first.tsc) / (double)(last.tsc - first.tsc);

	return first.ns + (uint64_t)(int64_t)(share * (double)(last.ns - first.ns));
}

void print_tally(int cpu, const struct tally *tally, double rate, struct clocks first, struct clocks last)
{
	printf("{\"cpu\":%d,\"samples\":%" PRIu64 ",\"interruptions\":%" PRIu64, cpu, tally->samples, tally->all.count);
	printf(",\"duration_ns\":%.0f,\"threshold_ns\":%.0f,\"total_ns\":%.0f,\"max_ns\":%.0f",
	       (double)tally->elapsed / rate, (double)tally->threshold / rate, (double)tally->all.total / rate,
	       (double)tally->all.longest / rate);
	printf(",\"clock\":[%" PRIu64 ",%" PRIu64 "]", clock_at(tally->start, first, last),
	       clock_at(tally->start + tally->elapsed, first, last));
	print_histogram(tally, rate);
	print_timeline(tally, rate);
	print_events(tally, rate);
	printf("}\n");
}
