/*
 * Read, copy and triad for each width of vector. The stores are non-temporal: an ordinary store first reads the line
 * that it writes, which would cost bandwidth that STREAM's way of counting does not count.
 */
#include "meter.h"

#include <immintrin.h>
#include <string.h>

/*
 * Sets each a[i] to the value. A block of vectors is loaded first and then stored in one burst, so that no
 * write-combining buffer waits half full for a load. On Zen 3, that makes triad a tenth quicker.
 */
#define BLOCK 8
#define STORE_EACH(lanes, vector, prefix, value)                                                                       \
	for (size_t block = 0; block < count; block += BLOCK * lanes) {                                                \
		vector values[BLOCK];                                                                                  \
                                                                                                                       \
		_Pragma("GCC unroll 8") for (size_t n = 0; n < BLOCK; n++) {                                           \
			size_t i = block + n * lanes;                                                                  \
                                                                                                                       \
			values[n] = value;                                                                             \
		}                                                                                                      \
		_Pragma("GCC unroll 8") for (size_t n = 0; n < BLOCK; n++)                                             \
			prefix##_stream_pd(a + block + n * lanes, values[n]);                                          \
	}

#define DEFINE_KERNELS(name, feature, vector, prefix)                                                                  \
	enum { name##_LANES = sizeof(vector) / sizeof(double) };                                                       \
                                                                                                                       \
	__attribute__((target(feature))) static double name##_read(double *a, const double *b, const double *c,        \
								   size_t count)                                       \
	{                                                                                                              \
		/* Four sums, so that no load waits for the addition before it. */                                     \
		vector w = {0}, x = {0}, y = {0}, z = {0};                                                             \
		double sum = 0;                                                                                        \
                                                                                                                       \
		(void)a;                                                                                               \
		for (size_t i = 0; i < count; i += 2 * name##_LANES) {                                                 \
			w += prefix##_load_pd(b + i);                                                                  \
			x += prefix##_load_pd(b + i + name##_LANES);                                                   \
			y += prefix##_load_pd(c + i);                                                                  \
			z += prefix##_load_pd(c + i + name##_LANES);                                                   \
		}                                                                                                      \
		w += x + y + z;                                                                                        \
		for (int lane = 0; lane < name##_LANES; lane++)                                                        \
			sum += w[lane];                                                                                \
		return sum;                                                                                            \
	}                                                                                                              \
                                                                                                                       \
	__attribute__((target(feature))) static double name##_copy(double *a, const double *b, const double *c,        \
								   size_t count)                                       \
	{                                                                                                              \
		(void)c;                                                                                               \
		STORE_EACH(name##_LANES, vector, prefix, prefix##_load_pd(b + i));                                     \
		return 0;                                                                                              \
	}                                                                                                              \
                                                                                                                       \
	__attribute__((target(feature))) static double name##_triad(double *a, const double *b, const double *c,       \
								    size_t count)                                      \
	{                                                                                                              \
		STORE_EACH(name##_LANES, vector, prefix, prefix##_load_pd(b + i) + TRIAD_FACTOR * prefix##_load_pd(c + i));\
		return 0;                                                                                              \
	}                                                                                                              \
                                                                                                                       \
	static const struct vectors name = {#name, {name##_read, name##_copy, name##_triad}};

DEFINE_KERNELS(avx512, "avx512f", __m512d, _mm512)
DEFINE_KERNELS(avx2, "avx2", __m256d, _mm256)
/* A hypervisor's default CPU model hides AVX from its guests. */
DEFINE_KERNELS(sse2, "sse2", __m128d, _mm)

const struct vectors *find_vectors(const char *name)
{
	const struct vectors *usable[] = {
		__builtin_cpu_supports("avx512f") ? &avx512 : NULL,
		__builtin_cpu_supports("avx2") ? &avx2 : NULL,
		&sse2,
	};

	for (size_t i = 0; i < sizeof(usable) / sizeof(*usable); i++)
		if (usable[i] && (!name || !strcmp(name, usable[i]->name)))
			return usable[i];
	return NULL;
}
