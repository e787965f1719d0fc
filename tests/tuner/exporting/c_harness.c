/* A model.c, with a way in to its comparison and checksums, and a count of what it holds. */

#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>

int held;                  /* blocks of the host's memory, and open files */
int allocations_left = -1; /* until one fails */
double deadline_s = 600;

static void *counted(void *made) {
    held += made != NULL;
    return made;
}

static void *counted_calloc(size_t count, size_t bytes) {
    return allocations_left-- == 0 ? NULL : counted(calloc(count, bytes));
}

static void counted_free(void *block) {
    held -= block != NULL;
    free(block);
}

#define GFXTUNE_DEADLINE_S deadline_s
#define calloc counted_calloc
#define malloc(bytes) counted_calloc(1, bytes)
#define free counted_free
#define fopen(path, mode) counted(fopen(path, mode))
#define fclose(file) (held--, fclose(file))

#include "model.c"

int test_compare(const void *result, const void *reference, gfxtune_dtype dtype, size_t count,
                 double scale, double tolerance, double outliers) {
    Comparison comparison = {result, reference, dtype, count, scale, tolerance, outliers};
    return compare(&comparison, NULL);
}

double test_rounded_to(gfxtune_dtype dtype, double value) { return rounded_to(dtype, value); }

uint32_t test_checksums(const unsigned char *data, size_t bytes, char *sha256) {
    sha256_of(data, bytes, sha256);
    return crc32_of(data, bytes);
}
