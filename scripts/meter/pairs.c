/*
 * Core-to-core latency: two threads hand a cache line back and forth with compare-and-swap.
 *
 * Between CCXs a line travels by way of the memory controller that is its home. So each pair gets a fresh page on the
 * first core's node, and goes through that page's lines, whose homes differ.
 */
#include "meter.h"

#include <stdatomic.h>

#define LINES 16
/* Batches are short, so that an interruption spoils few of them and leaves their median alone. */
#define ROUND_TRIPS 32
#define MOST_BATCHES 4096

enum { PONG, PING, NEXT_LINE, STOP };

struct line {
	_Alignas(PAGE_BYTES / LINES) atomic_int state;
};

static void *answer(void *page)
{
	struct line *lines = page;

	for (unsigned at = 0;;) {
		int seen = PING;

		if (atomic_compare_exchange_strong(&lines[at].state, &seen, PONG) || seen == PONG)
			continue;
		if (seen == STOP)
			return NULL;
		at = (at + 1) % LINES;
	}
}

/* Waits for the partner's answer, and then sends the word. */
static inline void send(struct line *line, int word)
{
	for (int seen = PONG; !atomic_compare_exchange_strong(&line->state, &seen, word);)
		seen = PONG;
}

static uint64_t cost_of_clock(void)
{
	uint64_t least = UINT64_MAX;

	for (int i = 0; i < 100; i++) {
		uint64_t before = clock_ns(), cost = clock_ns() - before;

		least = cost < least ? cost : least;
	}
	return least;
}

static double one_way(struct line *lines, int partner, uint64_t duration_ns, uint64_t clock_cost)
{
	static double times[MOST_BATCHES];
	uint64_t start = 0;
	size_t batches = 0;
	pthread_t thread;

	atomic_store(&lines[0].state, PONG); /* This is the page's first touch. */
	thread = start_on(partner, answer, lines);
	for (int is_last = 0; !is_last;) {
		struct line *line = &lines[batches % LINES];
		uint64_t before, after;

		/* The second word goes out only once the partner has come to this line. */
		send(line, PING);
		send(line, PING);
		before = clock_ns();
		for (int i = 0; i < ROUND_TRIPS; i++)
			send(line, PING);
		after = clock_ns();
		times[batches++] = ((double)(after - before) - (double)clock_cost) / ROUND_TRIPS / 2;
		start = start ? start : before;
		is_last = after - start >= duration_ns || batches == MOST_BATCHES;
		atomic_store(&lines[batches % LINES].state, PONG);
		send(line, is_last ? STOP : NEXT_LINE);
	}
	pthread_join(thread, NULL);
	return median(times, batches);
}

static void *ask(void *argument)
{
	const struct request *request = argument;
	struct place home = request->places[0];
	uint64_t clock_cost = cost_of_clock();
	struct line *lines;

	home.bytes = (size_t)request->count * PAGE_BYTES;
	lines = map_memory(&home, 0);
	for (int i = 1; i < request->count; i++)
		print_figure(one_way(lines + i * LINES, request->places[i].cpu, request->ns, clock_cost));
	return NULL;
}

void measure_pairs(const struct request *request)
{
	pthread_join(start_on(request->places[0].cpu, ask, (void *)request), NULL);
}
