/* The time of one load from memory, by following a chain of pointers that no cache holds and no prefetcher guesses. */
#include "meter.h"

#include <emmintrin.h>

/* Links lie four lines apart, so that a fetch of a line's neighbours brings no other link. */
#define STRIDE 256
/*
 * The chain is shuffled within windows that the TLB can cover with small pages. The figure is then the memory's, and
 * hardly depends on whether the profile allows huge pages.
 */
#define WINDOW_LINKS ((4u << 20) / STRIDE)
/* The clock is read after each batch of this many loads. */
#define BATCH 512
#define MOST_BATCHES 4096

struct link {
	_Alignas(STRIDE) struct link *next;
	size_t number; /* Its place along the chain. */
};

static struct link *first;
static size_t links;
static uint64_t duration_ns;

static void shuffle(uint32_t *order)
{
	static uint64_t state = 1;

	for (uint32_t i = 0; i < WINDOW_LINKS; i++) {
		uint32_t other;

		state = state * UINT64_C(6364136223846793005) + 1;
		other = (uint32_t)(state >> 33) % (i + 1);
		order[i] = order[other];
		order[other] = i;
	}
}

static void *build(void *place)
{
	static uint32_t order[WINDOW_LINKS];
	struct link *memory = map_memory(place, 1), **last = &first;

	for (size_t number = 0; number < links; number++) {
		struct link *link;

		if (number % WINDOW_LINKS == 0)
			shuffle(order);
		link = memory + number - number % WINDOW_LINKS + order[number % WINDOW_LINKS];
		link->number = number;
		*last = link;
		last = &link->next;
	}
	*last = first;
	for (size_t i = 0; i < links; i++)
		_mm_clflush(memory + i);
	_mm_mfence();
	return NULL;
}

/* Without this, the next walk would find these lines in this CCX's L3, and not in memory. */
static void evict(size_t count)
{
	for (struct link *link = first, *next; count--; link = next) {
		next = link->next;
		_mm_clflush(link);
	}
	_mm_mfence();
}

static void *walk(void *unused)
{
	static double times[MOST_BATCHES];
	uint64_t start = clock_ns(), before = start, now;
	struct link *link = first;
	size_t batches = 0;

	do {
		for (int i = 0; i < BATCH; i++)
			link = link->next;
		/* The compiler may not move the loads past the reading of the clock. */
		__asm__ volatile("" : "+r"(link) : : "memory");
		now = clock_ns();
		times[batches++] = (double)(now - before) / BATCH;
		before = now;
	} while (now - start < duration_ns && batches < MOST_BATCHES && (batches + 1) * BATCH < links);
	if (link->number != batches * BATCH)
		fail(WRONG_RESULT, "the chain of pointers was damaged");
	evict(batches * BATCH + 1);
	print_figure(median(times, batches));
	return unused;
}

void measure_latency(const struct request *request)
{
	struct place home = request->places[0];

	duration_ns = request->ns;
	links = home.bytes / STRIDE / WINDOW_LINKS * WINDOW_LINKS;
	if (!links)
		fail(CANNOT, "the chain needs at least 4 MiB");
	pthread_join(start_on(home.cpu, build, &home), NULL);
	for (int i = 0; i < request->count; i++)
		pthread_join(start_on(request->places[i].cpu, walk, NULL), NULL);
}
