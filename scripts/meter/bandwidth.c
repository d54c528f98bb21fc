/*
 * Every thread streams through three arrays of its own for the same time. A fixed time, unlike STREAM's fixed work,
 * keeps to the schedule on any machine, and keeps every thread loading the memory until the end.
 */
#include "meter.h"

#include <emmintrin.h>

/* The clock is read after each chunk of this many doubles. */
#define CHUNK 32768
/* Each array starts at another offset in a page, since a load waits for an earlier store that has the same offset. */
#define STAGGER 168

static const char *const names[KERNELS] = {"read", "copy", "triad"};
/* As in STREAM, each array that a kernel reads or writes counts once. */
static const size_t arrays_used[KERNELS] = {2, 2, 3};

struct worker {
	const struct place *place;
	pthread_t thread;
	double *a, *b, *c;
	size_t chunks;
	struct {
		uint64_t start, end, chunks;
	} runs[KERNELS];
};

static const struct vectors *chosen;
static uint64_t duration_ns;
static pthread_barrier_t together;

static void fill(struct worker *worker)
{
	size_t length;

	if (worker->place->bytes < HUGE_PAGE_BYTES)
		fail(CANNOT, "a thread needs at least 2 MiB");
	worker->chunks = (worker->place->bytes / sizeof(double) / 3 - STAGGER) / CHUNK;
	length = worker->chunks * CHUNK;
	worker->a = map_memory(worker->place, 1);
	worker->b = worker->a + length + STAGGER;
	worker->c = worker->b + length + STAGGER;
	for (size_t i = 0; i < length; i++) {
		double value = (int)(i % CHUNK);

		worker->a[i] = -1;
		worker->b[i] = value;
		worker->c[i] = value + 1;
	}
}

/* All values are small whole numbers, so every result is exact. */
static int is_right(const struct worker *worker, int kind, double sum)
{
	uint64_t done = worker->runs[kind].chunks;
	size_t written = (done < worker->chunks ? done : worker->chunks) * CHUNK;

	if (kind == READ)
		return sum == (double)done * CHUNK * CHUNK;
	for (size_t i = 0; i < written; i++) {
		double value = (int)(i % CHUNK);

		if (worker->a[i] != (kind == COPY ? value : value + TRIAD_FACTOR * (value + 1)))
			return 0;
	}
	return 1;
}

static double stream(struct worker *worker, int kind)
{
	uint64_t start = clock_ns(), now, done = 0;
	double sum = 0;

	do {
		size_t at = done++ % worker->chunks * CHUNK;

		sum += chosen->kernels[kind](worker->a + at, worker->b + at, worker->c + at, CHUNK);
	} while ((now = clock_ns()) - start < duration_ns);
	_mm_sfence();
	worker->runs[kind].start = start;
	worker->runs[kind].end = now;
	worker->runs[kind].chunks = done;
	return sum;
}

static void *work(void *argument)
{
	struct worker *worker = argument;

	fill(worker);
	for (int kind = 0; kind < KERNELS; kind++) {
		double sum;

		pthread_barrier_wait(&together);
		sum = stream(worker, kind);
		/* The check reads memory too, so it waits until no thread is timed. */
		pthread_barrier_wait(&together);
		if (!is_right(worker, kind, sum))
			fail(WRONG_RESULT, "%s gave a wrong result on CPU %d", names[kind], worker->place->cpu);
	}
	return NULL;
}

static double bytes_per_second(const struct worker *workers, int count, int kind)
{
	uint64_t start = UINT64_MAX, end = 0, chunks = 0;

	for (const struct worker *worker = workers; worker < workers + count; worker++) {
		start = worker->runs[kind].start < start ? worker->runs[kind].start : start;
		end = worker->runs[kind].end > end ? worker->runs[kind].end : end;
		chunks += worker->runs[kind].chunks;
	}
	return (double)(chunks * CHUNK * sizeof(double) * arrays_used[kind]) * 1e9 / (double)(end - start);
}

void measure_bandwidth(const struct request *request, const struct vectors *vectors)
{
	struct worker *workers = zeroed((size_t)request->count, sizeof(*workers));

	chosen = vectors;
	duration_ns = request->ns;
	pthread_barrier_init(&together, NULL, (unsigned)request->count);
	for (int i = 0; i < request->count; i++) {
		workers[i].place = &request->places[i];
		workers[i].thread = start_on(request->places[i].cpu, work, &workers[i]);
	}
	for (int i = 0; i < request->count; i++)
		pthread_join(workers[i].thread, NULL);
	for (int kind = 0; kind < KERNELS; kind++)
		print_figure(bytes_per_second(workers, request->count, kind));
}
