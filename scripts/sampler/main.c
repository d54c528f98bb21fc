/*
 * The sampler behind `epyc-tune jitter`, which reads the kernel's counters between the steps of this protocol:
 *
 *   out  a line of JSON for each CPU, with its thread's id or an error; then "ready"
 *   in   one byte starts the measurement, and a second one ends it early
 *   out  "done"
 *   in   end of file ends the threads
 *   out  a line of JSON for each measured CPU
 *
 * Every wait has a time limit, so the threads never keep spinning for a caller that has died or hangs.
 */
#define _GNU_SOURCE
#include "sampler.h"

#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define SECOND UINT64_C(1000000000)
#define START_LIMIT (10 * SECOND)
#define CALLER_LIMIT (60 * SECOND)
#define MAX_NS (366 * 86400 * SECOND)
#define MAX_EVENTS 1000000
#define STACK_BYTES (256 * 1024)

typedef struct {
	cpu_set_t part[MAX_CPUS / CPU_SETSIZE];
} wide_set;

static struct sampler *samplers;
static int count;

static _Noreturn void usage(void)
{
	fputs("usage: epyc-sampler CPULIST DURATION_NS THRESHOLD_NS EVENTS FIFO_PRIORITY\n"
	      "This is a part of `epyc-tune jitter`; run that instead.\n", stderr);
	exit(2);
}

static uint64_t next_number(char **text, uint64_t limit)
{
	uint64_t value;

	if (**text < '0' || **text > '9' || (value = strtoull(*text, text, 10)) > limit)
		usage();
	return value;
}

static uint64_t number(char *text, uint64_t limit)
{
	uint64_t value = next_number(&text, limit);

	if (*text)
		usage();
	return value;
}

static void parse_cpus(char *text, wide_set *cpus)
{
	do {
		uint64_t first = next_number(&text, MAX_CPUS - 1), last = first;

		if (*text == '-') {
			text++;
			last = next_number(&text, MAX_CPUS - 1);
		}
		if (last < first || (*text && *text != ','))
			usage();
		for (; first <= last; first++)
			CPU_SET_S(first, sizeof(*cpus), cpus->part);
	} while (*text++);
}

static uint64_t clock_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC_RAW, &now);
	return (uint64_t)now.tv_sec * SECOND + (uint64_t)now.tv_nsec;
}

/* Reads the TSC and the clock at nearly the same moment, by keeping the quickest of 100 tries. */
static struct clocks read_clocks(void)
{
	struct clocks found = {0, 0};
	uint64_t best = UINT64_MAX;

	for (int i = 0; i < 100; i++) {
		uint64_t before = ticks(), now = clock_ns(), spread = ticks() - before;

		if (spread < best) {
			best = spread;
			found = (struct clocks){before + spread / 2, now};
		}
	}
	return found;
}

static double ticks_per_ns(struct clocks first)
{
	struct clocks later;

	usleep(20000);
	later = read_clocks();
	return (double)(later.tsc - first.tsc) / (double)(later.ns - first.ns);
}

static void create_samplers(const wide_set *cpus, struct request request)
{
	samplers = aligned_alloc(CACHE_LINE_PAIR, (size_t)CPU_COUNT_S(sizeof(*cpus), cpus->part) * sizeof(*samplers));
	if (!samplers) {
		perror("epyc-sampler");
		exit(2);
	}
	for (int cpu = 0; cpu < MAX_CPUS; cpu++)
		if (CPU_ISSET_S((size_t)cpu, sizeof(*cpus), cpus->part))
			samplers[count++] = (struct sampler){.cpu = cpu, .request = request};
}

static int start_thread(struct sampler *sampler)
{
	wide_set one = {0};
	pthread_attr_t attributes;
	int error;

	CPU_SET_S((size_t)sampler->cpu, sizeof(one), one.part);
	pthread_attr_init(&attributes);
	pthread_attr_setstacksize(&attributes, STACK_BYTES);
	error = pthread_attr_setaffinity_np(&attributes, sizeof(one), one.part);
	if (!error)
		error = pthread_create(&sampler->thread, &attributes, measure, sampler);
	pthread_attr_destroy(&attributes);
	return error;
}

static void start_threads(void)
{
	for (struct sampler *sampler = samplers; sampler < samplers + count; sampler++) {
		int error = start_thread(sampler);

		sampler->started = !error;
		if (error)
			printf("{\"cpu\":%d,\"error\":\"cannot start a thread there: %s\"}\n", sampler->cpu, strerror(error));
	}
}

static void announce(struct sampler *sampler, uint64_t deadline)
{
	int tid;

	while (!(tid = atomic_load(&sampler->tid)) && clock_ns() < deadline)
		usleep(1000);
	if (!tid)
		printf("{\"cpu\":%d,\"error\":\"another task never gave up the CPU\"}\n", sampler->cpu);
	else if (sampler->failed_to)
		printf("{\"cpu\":%d,\"error\":\"cannot %s: %s\"}\n", sampler->cpu, sampler->failed_to,
		       strerror(sampler->error));
	else
		printf("{\"cpu\":%d,\"tid\":%d}\n", sampler->cpu, tid);
}

static void set_phase(enum phase phase)
{
	for (int i = 0; i < count; i++)
		atomic_store(&samplers[i].phase, phase);
}

static void say(const char *word)
{
	puts(word);
	fflush(stdout);
}

/* Returns true if a byte arrived on stdin, and false at end of file or after the time limit. */
static int read_byte(uint64_t limit_ns)
{
	struct timespec limit = {(time_t)(limit_ns / SECOND), (long)(limit_ns % SECOND)};
	struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
	char byte;

	return ppoll(&input, 1, &limit, NULL) > 0 && read(STDIN_FILENO, &byte, 1) == 1;
}

/* Joins the thread. If another task starves it for a second, moves it to the main thread's CPUs so that it can end. */
static void finish(struct sampler *sampler)
{
	wide_set ours;

	if (!sched_getaffinity(0, sizeof(ours), ours.part)) {
		struct timespec soon;

		clock_gettime(CLOCK_REALTIME, &soon);
		soon.tv_sec++;
		if (!pthread_timedjoin_np(sampler->thread, NULL, &soon))
			return;
		pthread_setaffinity_np(sampler->thread, sizeof(ours), ours.part);
	}
	pthread_join(sampler->thread, NULL);
}

static void run(uint64_t duration_ns)
{
	uint64_t deadline;

	start_threads();
	deadline = clock_ns() + START_LIMIT;
	for (int i = 0; i < count; i++)
		if (samplers[i].started)
			announce(&samplers[i], deadline);
	/* This may fail on RLIMIT_MEMLOCK. That is harmless: the pages are present, and only reclaim would evict them. */
	mlockall(MCL_CURRENT);
	say("ready");
	if (read_byte(CALLER_LIMIT)) {
		set_phase(MEASURE);
		read_byte(duration_ns);
		set_phase(LINGER);
		say("done");
		while (read_byte(CALLER_LIMIT))
			;
	}
	set_phase(LEAVE);
}

int main(int argc, char **argv)
{
	wide_set cpus = {0};
	struct request request;
	struct clocks first = read_clocks(), last;
	uint64_t duration_ns;

	if (argc != 6)
		usage();
	/* The caller gets these signals too. It then ends the run through stdin, and still wants the result. */
	signal(SIGINT, SIG_IGN);
	signal(SIGTERM, SIG_IGN);
	parse_cpus(argv[1], &cpus);
	duration_ns = number(argv[2], MAX_NS);
	request.ticks_per_ns = ticks_per_ns(first);
	request.threshold = (uint64_t)((double)number(argv[3], MAX_NS) * request.ticks_per_ns + 0.5);
	request.events = number(argv[4], MAX_EVENTS);
	request.fifo_priority = (int)number(argv[5], 99);
	create_samplers(&cpus, request);
	run(duration_ns);
	last = read_clocks();
	for (int i = 0; i < count; i++) {
		if (samplers[i].started)
			finish(&samplers[i]);
		if (samplers[i].tally)
			print_tally(samplers[i].cpu, samplers[i].tally, request.ticks_per_ns, first, last);
	}
	return fflush(stdout) ? 2 : 0;
}
