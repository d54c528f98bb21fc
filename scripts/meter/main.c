/*
 * The meter behind `epyc-tune measure`, which starts it once for each step of its schedule:
 *
 *   epyc-meter JOB NS CPU:NODE:BYTES...
 *
 *   bandwidth  A thread in each place streams its own memory. The figures are the bytes a second of read, copy and
 *              triad, over all threads. The first line names the vectors, and bandwidth:NAME chooses them.
 *   latency    The first place's memory is read from each place in turn. Each figure is the nanoseconds of one load.
 *   pairs      The first place trades a cache line with each other place in turn. Each figure is nanoseconds one way.
 *   clock      A thread spins in each place. Each figure is that thread's clock in hertz.
 *
 * Each figure takes NS nanoseconds, and is printed on a line of its own. A failure is one line on stderr, and
 * the exit status is 3 if a result was wrong.
 */
#define _GNU_SOURCE
#include "meter.h"

#include <errno.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define MAX_CPUS 16384
#define MAX_NODES 1024
#define MAX_NS UINT64_C(60000000000)
#define MAX_BYTES (UINT64_C(1) << 40)
#define STACK_BYTES (256 * 1024)
#define MPOL_BIND 2

static _Noreturn void usage(void)
{
	fputs("usage: epyc-meter JOB NS CPU:NODE:BYTES...\n"
	      "This is a part of `epyc-tune measure`; run that instead.\n", stderr);
	exit(2);
}

void fail(enum failure status, const char *format, ...)
{
	va_list values;

	/* The lock is never released, so only the first thread that fails is heard. */
	flockfile(stderr);
	va_start(values, format);
	vfprintf(stderr, format, values);
	va_end(values);
	fputc('\n', stderr);
	_exit(status);
}

uint64_t clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

void *zeroed(size_t count, size_t size)
{
	void *memory = calloc(count, size);

	if (!memory)
		fail(CANNOT, "cannot get memory: %s", strerror(errno));
	return memory;
}

/*
 * The memory is not yet touched. It is bound to its node, since a first touch alone would go to another node when the
 * page cache fills this node, or when the caller has a NUMA policy.
 */
void *map_memory(const struct place *place, int huge)
{
	size_t size = place->bytes + HUGE_PAGE_BYTES;
	char *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	uint64_t nodes[MAX_NODES / 64] = {0};

	if (memory == MAP_FAILED)
		fail(CANNOT, "cannot get memory: %s", strerror(errno));
	if (place->node >= 0) {
		nodes[place->node / 64] = UINT64_C(1) << place->node % 64;
		if (syscall(SYS_mbind, memory, size, (long)MPOL_BIND, nodes, MAX_NODES + 1L, 0L))
			fail(CANNOT, "cannot bind memory to node %d: %s", place->node, strerror(errno));
	}
	/* This fails on a kernel without transparent huge pages, and small pages then serve. */
	madvise(memory, size, huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
	return memory + (-(uintptr_t)memory & (HUGE_PAGE_BYTES - 1));
}

pthread_t start_on(int cpu, void *(*work)(void *), void *argument)
{
	cpu_set_t one[MAX_CPUS / CPU_SETSIZE] = {0};
	pthread_attr_t attributes;
	pthread_t thread;
	int error;

	CPU_SET_S((size_t)cpu, sizeof(one), one);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	error = pthread_attr_setaffinity_np(&attributes, sizeof(one), one);
	if (error || (error = pthread_create(&thread, &attributes, work, argument)))
		fail(CANNOT, "cannot start a thread on CPU %d: %s", cpu, strerror(error));
	pthread_attr_destroy(&attributes);
	return thread;
}

static int ascending(const void *one, const void *other)
{
	return (*(const double *)one > *(const double *)other) - (*(const double *)one < *(const double *)other);
}

/* This sorts the values. */
double median(double *values, size_t count)
{
	qsort(values, count, sizeof(*values), ascending);
	return values[(count - 1) / 2];
}

void print_figure(double figure)
{
	printf("%.2f\n", figure);
}

/* Reads a number that ends with the given character, and steps over both. */
static long long next_number(char **text, char end, long long least, long long most)
{
	char *start = *text;
	long long value = strtoll(start, text, 10);

	if (*text == start || *(*text)++ != end || value < least || value > most)
		usage();
	return value;
}

static struct request parse(int count, char **words)
{
	struct place *places = zeroed((size_t)count, sizeof(*places));

	for (int i = 1; i < count; i++) {
		places[i - 1].cpu = (int)next_number(&words[i], ':', 0, MAX_CPUS - 1);
		places[i - 1].node = (int)next_number(&words[i], ':', -1, MAX_NODES - 1);
		places[i - 1].bytes = (size_t)next_number(&words[i], '\0', 0, MAX_BYTES);
	}
	return (struct request){(uint64_t)next_number(&words[0], '\0', 1, MAX_NS), count - 1, places};
}

int main(int argc, char **argv)
{
	struct request request;
	char *job, *choice;

	if (argc < 4)
		usage();
	request = parse(argc - 2, argv + 2);
	choice = argv[1];
	job = strsep(&choice, ":");
	if (!strcmp(job, "bandwidth")) {
		const struct vectors *vectors = find_vectors(choice);

		if (!vectors)
			fail(CANNOT, "this processor lacks %s", choice);
		puts(vectors->name);
		measure_bandwidth(&request, vectors);
	} else if (!strcmp(job, "latency")) {
		measure_latency(&request);
	} else if (!strcmp(job, "pairs")) {
		measure_pairs(&request);
	} else if (!strcmp(job, "clock")) {
		measure_clock(&request);
	} else {
		usage();
	}
	return fflush(stdout) ? 2 : 0;
}
