/* What the meter's jobs share. main.c describes the command line and the output. */
#ifndef METER_H
#define METER_H

#include <pthread.h>
#include <stddef.h>
#include <stdint.h>

#define PAGE_BYTES 4096
#define HUGE_PAGE_BYTES (UINT64_C(2) << 20)

/* Where one thread runs, and the memory that it takes. */
struct place {
	int cpu;
	int node; /* With -1 the kernel chooses the node. */
	size_t bytes;
};

struct request {
	uint64_t ns; /* The time for one figure. */
	int count;
	const struct place *places;
};

/* A kernel works through `count` doubles of each array that it uses. Only the kernel that reads returns a sum. */
typedef double kernel(double *a, const double *b, const double *c, size_t count);

enum { READ, COPY, TRIAD, KERNELS };
#define TRIAD_FACTOR 3.0

struct vectors {
	const char *name;
	kernel *kernels[KERNELS];
};

/* The widest vectors that this processor has, or the ones that are named. NULL if the processor lacks those. */
const struct vectors *find_vectors(const char *name);

enum failure { CANNOT = 1, WRONG_RESULT = 3 };

_Noreturn void fail(enum failure status, const char *format, ...) __attribute__((format(printf, 2, 3)));
uint64_t clock_ns(void);
void *zeroed(size_t count, size_t size);
void *map_memory(const struct place *place, int huge);
pthread_t start_on(int cpu, void *(*work)(void *), void *argument);
double median(double *values, size_t count);
void print_figure(double figure);

void measure_bandwidth(const struct request *request, const struct vectors *vectors);
void measure_latency(const struct request *request);
void measure_pairs(const struct request *request);
void measure_clock(const struct request *request);

#endif
