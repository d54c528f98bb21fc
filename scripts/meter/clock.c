/* A core's clock, from a chain of additions that each take one cycle. This needs no counter, and so no root. */
#include "meter.h"

#define ADDS_IN_LOOP 100
#define LOOPS 2000
#define TEXT(number) #number
#define REPEATED(count, instruction) ".rept " TEXT(count) "\n" instruction "\n.endr"

struct spinner {
	pthread_t thread;
	uint64_t duration_ns, least_ns;
};

/* The quickest batch is the one that nothing interrupted, once the governor had raised the clock. */
static void *spin(void *argument)
{
	struct spinner *spinner = argument;
	uint64_t start = clock_ns(), before = start, now, least = UINT64_MAX;

	do {
		uint64_t sum = 0;

		/* The addend is a register, since some processors add a constant in no time at all. */
		for (int i = 0; i < LOOPS; i++)
			__asm__ volatile(REPEATED(ADDS_IN_LOOP, "add %1, %0") : "+&r"(sum) : "r"(UINT64_C(1)));
		now = clock_ns();
		least = now > before && now - before < least ? now - before : least;
		before = now;
	} while (now - start < spinner->duration_ns);
	spinner->least_ns = least;
	return NULL;
}

void measure_clock(const struct request *request)
{
	struct spinner *spinners = zeroed((size_t)request->count, sizeof(*spinners));

	for (int i = 0; i < request->count; i++) {
		spinners[i].duration_ns = request->ns;
		spinners[i].thread = start_on(request->places[i].cpu, spin, &spinners[i]);
	}
	for (int i = 0; i < request->count; i++) {
		pthread_join(spinners[i].thread, NULL);
		print_figure(1e9 * ADDS_IN_LOOP * LOOPS / (double)spinners[i].least_ns);
	}
}
