/* Runs a gfxtune bundle through HIP. model.h says how to call it.
 *
 * A bundle has a variant for each set of input shapes. A variant is a list of kernel launches,
 * whose arguments lie in the caller's tensors, in the weights, or in the arena: one allocation
 * for all intermediate results.
 *
 * The parts of this file, in order: what describes a bundle, HIP, errors, checksums, files,
 * comparing results, a run, loading, and the functions of model.h. All that is the same for every
 * model. Last come the tables of this one, which `gfxtune export` made from its manifests.
 */

#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L /* for clock_gettime */
#endif

#define GFXTUNE_KEEP_PREFIX
#include "model.h"

#include <errno.h>
#include <inttypes.h>
#include <math.h> /* only its macros, so there is no need for -lm */
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#error "compile model.c without -ffast-math, under which its self-check cannot see a NaN"
#endif

/* For any wait for the GPU. */
#ifndef GFXTUNE_DEADLINE_S
#define GFXTUNE_DEADLINE_S 60
#endif

#define KERNEL_ALIGNMENT 16

/* ---- What describes a bundle ---- */

typedef struct {
    const char *path; /* within the bundle's folder */
    size_t bytes;
    const char *sha256;
} File;

typedef struct {
    File code_object;
    const char *name;
} Kernel;

typedef struct {
    size_t file_offset;
    size_t bytes;
    size_t device_offset;
} Weight;

typedef enum { IN_INPUT, IN_OUTPUT, IN_ARENA, IN_WEIGHTS } Region;

typedef struct {
    Region region;
    size_t at; /* the number of the input or output, or else an offset in bytes */
} Place;

typedef struct {
    size_t kernel;
    unsigned workgroups;
    unsigned threads;
    size_t first_argument; /* in the variant's `arguments` */
    size_t argument_count;
} Launch;

/* An output that is one of the inputs. */
typedef struct {
    size_t input;
    size_t output;
} PassThrough;

/* Every element at `place` must lie in low..high, both included. */
typedef struct {
    Place place;
    gfxtune_dtype dtype;
    size_t bytes;
    size_t host_offset; /* of its copy in `indices` */
    int64_t low;
    int64_t high;
    const char *layer;
    const char *complaint; /* for an index that the model computes; NULL for an input */
} IndexCheck;

/* An input or an output of the self-check. */
typedef struct {
    size_t file_offset;
    size_t arena_offset;
    double scale; /* the size of an output's typical element */
} Sample;

typedef struct {
    gfxtune_tensors signature;
    const Launch *launches;
    size_t launch_count;
    const Place *arguments;
    const PassThrough *pass_throughs;
    size_t pass_through_count;
    const IndexCheck *index_checks;
    size_t index_check_count;
    File self_check;
    const Sample *samples; /* the inputs, then the outputs */
    double tolerance;
    double outliers; /* the share of results that may miss the tolerance by far */
} Variant;

typedef struct {
    const char *path;
    size_t file_bytes;
    size_t part_bytes;
    const uint32_t *crc32s; /* one for each part of the file */
    const Weight *weights;
    size_t weight_count;
    size_t device_bytes;
} WeightsFile;

typedef struct {
    const char *arch;
    const Kernel *kernels;
    size_t kernel_count;
    const Variant *variants;
    size_t variant_count;
    WeightsFile weights_file;
    size_t arena_bytes;
    size_t index_bytes;
    size_t most_arguments;
} Bundle;

static const Bundle *bundle(void);

typedef struct {
    unsigned char *image; /* HIP may go on reading it after it has loaded it. */
    void *module;
    void *function;
} LoadedKernel;

typedef struct GFXTUNE_NAME(instance) {
    int device;
    LoadedKernel *kernels;
    void *weights;
    void *arena;
    void *indices;         /* pinned: what the index checks of the latest run look at */
    const Variant *latest; /* that of the latest run */
    void **addresses;      /* the arguments of one launch */
    void **parameters;     /* a pointer to each of those, as HIP wants them */
    void *stream;          /* only while loading */
    void *staging;         /* pinned, and only while loading */
    bool is_stuck;
} Instance;

/* ---- HIP ----
 * Declared here, so that ROCm's headers need not be installed. They are called alike from ROCm
 * 5.7 on. Every handle is a pointer, and hipError_t is an int. */

#ifdef __cplusplus
extern "C" {
#endif
int hipInit(unsigned flags);
int hipGetDeviceCount(int *count);
int hipGetDevice(int *device);
int hipSetDevice(int device);
/* Every release has at least one of these two. The second came with ROCm 6. */
int hipGetDeviceProperties(void *properties, int device) __attribute__((weak));
int hipGetDevicePropertiesR0600(void *properties, int device) __attribute__((weak));
const char *hipGetErrorString(int code);
int hipMalloc(void **address, size_t bytes);
int hipFree(void *address);
int hipHostMalloc(void **address, size_t bytes, unsigned flags);
int hipHostFree(void *address);
int hipMemcpyHtoDAsync(void *target, void *source, size_t bytes, void *stream);
int hipMemcpyDtoHAsync(void *target, void *source, size_t bytes, void *stream);
int hipMemcpyDtoDAsync(void *target, void *source, size_t bytes, void *stream);
int hipStreamCreateWithFlags(void **stream, unsigned flags);
int hipStreamQuery(void *stream);
int hipStreamDestroy(void *stream);
int hipModuleLoadData(void **module, const void *image);
int hipModuleGetFunction(void **function, void *module, const char *name);
int hipModuleUnload(void *module);
int hipModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                          unsigned block_x, unsigned block_y, unsigned block_z, unsigned lds_bytes,
                          void *stream, void **parameters, void **extra);
#ifdef __cplusplus
}
#endif

#define HIP_OUT_OF_MEMORY 2
#define HIP_NOT_READY 600
#define HIP_STREAM_NON_BLOCKING 1u
#define HIP_HOST_COHERENT 0x40000000u
/* Of gcnArchName, in the hipDeviceProp_t that each of the two functions fills. */
#define HIP_ARCH_OFFSET 396
#define HIP_ARCH_OFFSET_R0600 1160
#define HIP_ARCH_BYTES 256

/* ---- Errors ---- */

/* Returns from the calling function if `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        gfxtune_status tried = (call);                                                             \
        if (tried != GFXTUNE_OK) return tried;                                                     \
    } while (0)

/* Calls HIP, and puts a failure in the calling function's `error`. */
#define HIP(function, ...) status_of_hip(function(__VA_ARGS__), #function, error)

__attribute__((format(printf, 3, 4))) static gfxtune_status
fail(gfxtune_error *error, gfxtune_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    if (error) vsnprintf(error->message, sizeof error->message, format, values);
    va_end(values);
    return status;
}

__attribute__((format(printf, 2, 3))) static void
add_to_message(gfxtune_error *error, const char *format, ...) {
    if (!error) return;
    size_t used = strlen(error->message);
    va_list values;
    va_start(values, format);
    vsnprintf(error->message + used, sizeof error->message - used, format, values);
    va_end(values);
}

static gfxtune_status status_of_hip(int code, const char *function, gfxtune_error *error) {
    if (code == 0) return GFXTUNE_OK;
    gfxtune_status status = code == HIP_OUT_OF_MEMORY ? GFXTUNE_OUT_OF_MEMORY : GFXTUNE_HIP_FAILED;
    return fail(error, status, "%s failed: %s (%d)", function, hipGetErrorString(code), code);
}

static gfxtune_status no_host_memory(gfxtune_error *error) {
    return fail(error, GFXTUNE_OUT_OF_MEMORY, "the host is out of memory");
}

/* ---- Checksums ---- */

static uint32_t rotate_right(uint32_t word, int bits) { return word >> bits | word << (32 - bits); }

/* SHA-256, with the names of FIPS 180-4. */
static void sha256_block(uint32_t state[8], const unsigned char *block) {
    static const uint32_t k[64] = {
        0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4,
        0xab1c5ed5, 0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe,
        0x9bdc06a7, 0xc19bf174, 0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f,
        0x4a7484aa, 0x5cb0a9dc, 0x76f988da, 0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7,
        0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967, 0x27b70a85, 0x2e1b2138, 0x4d2c6dfc,
        0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85, 0xa2bfe8a1, 0xa81a664b,
        0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070, 0x19a4c116,
        0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
        0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7,
        0xc67178f2,
    };
    uint32_t w[64];
    for (int t = 0; t < 16; t++) {
        const unsigned char *word = block + 4 * t;
        w[t] = (uint32_t)word[0] << 24 | (uint32_t)word[1] << 16 | (uint32_t)word[2] << 8 | word[3];
    }
    for (int t = 16; t < 64; t++) {
        uint32_t sigma0 = rotate_right(w[t - 15], 7) ^ rotate_right(w[t - 15], 18) ^ w[t - 15] >> 3;
        uint32_t sigma1 = rotate_right(w[t - 2], 17) ^ rotate_right(w[t - 2], 19) ^ w[t - 2] >> 10;
        w[t] = sigma1 + w[t - 7] + sigma0 + w[t - 16];
    }
    uint32_t a = state[0], b = state[1], c = state[2], d = state[3];
    uint32_t e = state[4], f = state[5], g = state[6], h = state[7];
    for (int t = 0; t < 64; t++) {
        uint32_t sum0 = rotate_right(a, 2) ^ rotate_right(a, 13) ^ rotate_right(a, 22);
        uint32_t sum1 = rotate_right(e, 6) ^ rotate_right(e, 11) ^ rotate_right(e, 25);
        uint32_t t1 = h + sum1 + ((e & f) ^ (~e & g)) + k[t] + w[t];
        uint32_t t2 = sum0 + ((a & b) ^ (a & c) ^ (b & c));
        h = g;
        g = f;
        f = e;
        e = d + t1;
        d = c;
        c = b;
        b = a;
        a = t1 + t2;
    }
    const uint32_t added[8] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; i++) state[i] += added[i];
}

static void sha256_of(const unsigned char *data, size_t bytes, char hex[65]) {
    uint32_t state[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                         0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
    size_t rest = bytes % 64;
    for (size_t at = 0; at < bytes - rest; at += 64) sha256_block(state, data + at);

    /* The rest, a set bit, zeros, and the length in bits. */
    unsigned char tail[128] = {0};
    size_t tail_bytes = rest < 56 ? 64 : 128;
    memcpy(tail, data + bytes - rest, rest);
    tail[rest] = 0x80;
    for (size_t i = 0; i < 8; i++) {
        tail[tail_bytes - 1 - i] = (unsigned char)((uint64_t)bytes * 8 >> 8 * i);
    }
    for (size_t at = 0; at < tail_bytes; at += 64) sha256_block(state, tail + at);
    for (int i = 0; i < 8; i++) snprintf(hex + 8 * i, 9, "%08" PRIx32, state[i]);
}

/* zlib's CRC-32. It takes eight bytes a step, since weights can be gigabytes. */
static uint32_t crc32_of(const unsigned char *data, size_t bytes) {
    uint32_t table[8][256]; /* [n][byte] is the remainder of that byte, followed by n zeros. */
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t remainder = byte;
        for (int n = 0; n < 8; n++) {
            for (int bit = 0; bit < 8; bit++) {
                remainder = remainder >> 1 ^ (remainder & 1 ? 0xedb88320 : 0);
            }
            table[n][byte] = remainder;
        }
    }
    uint32_t crc = 0xffffffff;
    for (; bytes >= 8; data += 8, bytes -= 8) {
        crc = table[7][data[0] ^ (crc & 255)] ^ table[6][data[1] ^ (crc >> 8 & 255)] ^
              table[5][data[2] ^ (crc >> 16 & 255)] ^ table[4][data[3] ^ crc >> 24] ^
              table[3][data[4]] ^ table[2][data[5]] ^ table[1][data[6]] ^ table[0][data[7]];
    }
    for (; bytes > 0; data++, bytes--) crc = table[0][data[0] ^ (crc & 255)] ^ crc >> 8;
    return ~crc;
}

/* ---- Files ---- */

static gfxtune_status open_file(const char *folder, const char *name, FILE **file,
                                gfxtune_error *error) {
    size_t bytes = strlen(folder) + strlen(name) + sizeof "/";
    char *path = (char *)malloc(bytes);
    if (!path) return no_host_memory(error);
    snprintf(path, bytes, "%s/%s", folder, name);
    gfxtune_status status = GFXTUNE_OK;
    *file = fopen(path, "rb");
    if (!*file) status = fail(error, GFXTUNE_BAD_FILE, "cannot open %s: %s", path, strerror(errno));
    free(path);
    return status;
}

static gfxtune_status wrong_file(const char *folder, const char *name, gfxtune_error *error) {
    return fail(error, GFXTUNE_BAD_FILE,
                "%s in %s is not the file that was exported with this program's model.c", name,
                folder);
}

static gfxtune_status read_checked(const char *folder, const File *wanted, unsigned char *content,
                                   gfxtune_error *error) {
    FILE *file = NULL;
    TRY(open_file(folder, wanted->path, &file, error));
    size_t bytes = fread(content, 1, wanted->bytes, file);
    bool is_longer = fgetc(file) != EOF;
    fclose(file);
    char sha256[65];
    sha256_of(content, bytes, sha256);
    if (is_longer || strcmp(sha256, wanted->sha256) != 0) {
        return wrong_file(folder, wanted->path, error);
    }
    return GFXTUNE_OK;
}

/* ---- Comparing results ----
 * The rules are those of gfxtune_runtime/comparison.py. An element is right if
 * |error| <= tolerance * (|reference| + scale), with the rounding of its type on top. */

/* So many results may miss the tolerance, and by so much. */
#define NEAR_MISS_SHARE (1.0 / 2000)
#define NEAR_MISS_FACTOR 5
/* Of the tolerance, what the average element may use. */
#define AVERAGE_PERCENT 25
#define AVERAGED_AT_LEAST 64
#define AVERAGED_AT_MOST 16384

static size_t element_bytes(gfxtune_dtype dtype) {
    switch (dtype) {
    case GFXTUNE_INT64: return 8;
    case GFXTUNE_FLOAT32:
    case GFXTUNE_INT32: return 4;
    case GFXTUNE_FLOAT16:
    case GFXTUNE_BFLOAT16:
    case GFXTUNE_INT16: return 2;
    default: return 1;
    }
}

static bool is_float(gfxtune_dtype dtype) {
    return dtype == GFXTUNE_FLOAT32 || dtype == GFXTUNE_FLOAT16 || dtype == GFXTUNE_BFLOAT16;
}

static double magnitude_of(double value) { return value < 0 ? -value : value; }

static double from_float32_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static double from_float16_bits(uint16_t bits) {
    int exponent = bits >> 10 & 31;
    int fraction = bits & 1023;
    double magnitude = fraction * 0x1p-24;
    if (exponent == 31) {
        magnitude = fraction ? NAN : INFINITY;
    } else if (exponent > 0) {
        magnitude = (1024 + fraction) * 0x1p-25 * (1 << exponent);
    }
    return bits >> 15 ? -magnitude : magnitude;
}

static double element_at(const unsigned char *elements, gfxtune_dtype dtype, size_t index) {
    uint64_t bits = 0; /* Hosts of ROCm are little-endian. */
    memcpy(&bits, elements + index * element_bytes(dtype), element_bytes(dtype));
    switch (dtype) {
    case GFXTUNE_FLOAT32: return from_float32_bits((uint32_t)bits);
    case GFXTUNE_FLOAT16: return from_float16_bits((uint16_t)bits);
    case GFXTUNE_BFLOAT16: return from_float32_bits((uint32_t)bits << 16);
    case GFXTUNE_INT32: return (int32_t)bits;
    case GFXTUNE_INT16: return (int16_t)bits;
    case GFXTUNE_INT8: return (int8_t)bits;
    default: return (double)(int64_t)bits;
    }
}

static double rounded_to_float16(double value) {
    double magnitude = magnitude_of(value);
    if (magnitude >= 65520) return value < 0 ? -INFINITY : INFINITY;
    double spacing = 0x1p-24;
    while (magnitude >= 2048 * spacing) spacing *= 2;
    /* From 2^52 on, a double has no fraction, so the addition rounds. */
    volatile double steps = magnitude / spacing + 0x1p52;
    return (steps - 0x1p52) * (value < 0 ? -spacing : spacing);
}

/* To the nearest value of a float type, and from a tie to the even one. */
static double rounded_to(gfxtune_dtype dtype, double value) {
    if (!isfinite(value)) return value;
    if (dtype == GFXTUNE_FLOAT16) return rounded_to_float16(value);
    float single = (float)value;
    if (dtype == GFXTUNE_FLOAT32) return single;
    uint32_t bits;
    memcpy(&bits, &single, sizeof bits);
    return from_float32_bits((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
}

typedef struct {
    const unsigned char *result;
    const unsigned char *reference;
    gfxtune_dtype dtype;
    size_t count;
    double scale;
    double tolerance;
    double outliers;
} Comparison;

typedef struct {
    double result;
    double reference;
    double low;
    double high;
    bool is_right;
} Element;

static Element compare_element(const Comparison *comparison, size_t index, double tolerance) {
    gfxtune_dtype dtype = comparison->dtype;
    Element element;
    element.result = element_at(comparison->result, dtype, index);
    element.reference = element_at(comparison->reference, dtype, index);
    if (!is_float(dtype)) {
        /* By their bytes, since a double does not hold every int64. */
        size_t bytes = element_bytes(dtype);
        size_t at = index * bytes;
        element.is_right = memcmp(comparison->result + at, comparison->reference + at, bytes) == 0;
        element.low = element.high = element.reference;
        return element;
    }
    double magnitude = isfinite(element.reference) ? magnitude_of(element.reference) : 0;
    double slack = (magnitude + comparison->scale) * tolerance;
    element.low = rounded_to(dtype, element.reference - slack);
    element.high = rounded_to(dtype, element.reference + slack);
    bool both_are_nan = isnan(element.result) && isnan(element.reference);
    element.is_right =
        both_are_nan || (element.low <= element.result && element.result <= element.high);
    return element;
}

static gfxtune_status check_elements(const Comparison *comparison, gfxtune_error *error) {
    size_t count = comparison->count;
    double tolerance = comparison->tolerance;
    size_t misses = 0;
    for (size_t i = 0; i < count; i++) {
        if (!compare_element(comparison, i, tolerance).is_right) misses++;
    }
    if (misses == 0) return GFXTUNE_OK;

    /* The number of outliers that is allowed is rounded up. */
    bool are_outliers =
        count >= AVERAGED_AT_LEAST && (double)(misses - 1) < (double)count * comparison->outliers;
    if (!are_outliers && (double)misses <= (double)count * NEAR_MISS_SHARE) {
        tolerance *= NEAR_MISS_FACTOR;
    }
    for (size_t i = 0; i < count; i++) {
        Element element = compare_element(comparison, i, tolerance);
        bool is_excused = are_outliers && isfinite(element.result) && isfinite(element.reference);
        if (!element.is_right && !is_excused) {
            return fail(error, GFXTUNE_SELF_CHECK_FAILED,
                        "%zu of %zu elements are wrong: element %zu is %.7g, not %.7g", misses,
                        count, i, element.result, element.reference);
        }
    }
    return GFXTUNE_OK;
}

/* Rounding errors scatter, but a wrong factor or a lost term shifts every element. */
static gfxtune_status check_average(const Comparison *comparison, gfxtune_error *error) {
    size_t step = comparison->count / AVERAGED_AT_MOST | 1;
    size_t averaged = 0;
    double squares = 0;
    for (size_t i = 0; i < comparison->count; i += step) {
        Element element = compare_element(comparison, i, comparison->tolerance);
        double width = element.high - element.low;
        if (!element.is_right || !isfinite(width) || width == 0) continue;
        double percent = 100 * (2 * element.result - element.low - element.high) / width;
        squares += percent * percent;
        averaged++;
    }
    if (averaged < AVERAGED_AT_LEAST) return GFXTUNE_OK;
    int average_percent = 0; /* the root mean square, rounded up */
    while (average_percent * average_percent < squares / (double)averaged) average_percent++;
    if (average_percent <= AVERAGE_PERCENT) return GFXTUNE_OK;
    return fail(error, GFXTUNE_SELF_CHECK_FAILED,
                "the average error is %d%% of the tolerance (limit: %d%%)", average_percent,
                AVERAGE_PERCENT);
}

static gfxtune_status compare(const Comparison *comparison, gfxtune_error *error) {
    TRY(check_elements(comparison, error));
    return check_average(comparison, error);
}

/* ---- A run ---- */

static const char *name_of_dtype(gfxtune_dtype dtype) {
    switch (dtype) {
    case GFXTUNE_FLOAT32: return "float32";
    case GFXTUNE_FLOAT16: return "float16";
    case GFXTUNE_BFLOAT16: return "bfloat16";
    case GFXTUNE_INT64: return "int64";
    case GFXTUNE_INT32: return "int32";
    case GFXTUNE_INT16: return "int16";
    case GFXTUNE_INT8: return "int8";
    case GFXTUNE_UINT8: return "uint8";
    case GFXTUNE_BOOL: return "bool";
    }
    return "an unknown type";
}

static void add_types_to_message(gfxtune_error *error, const gfxtune_tensor *tensors,
                                 size_t count) {
    for (size_t i = 0; i < count; i++) {
        add_to_message(error, "%s%s [", i ? ", " : "", name_of_dtype(tensors[i].dtype));
        for (size_t axis = 0; tensors[i].shape && axis < tensors[i].rank; axis++) {
            add_to_message(error, "%s%" PRId64, axis ? ", " : "", tensors[i].shape[axis]);
        }
        add_to_message(error, "]");
    }
}

static bool have_same_types(const gfxtune_tensor *given, const gfxtune_tensor *wanted,
                            size_t count) {
    for (size_t i = 0; i < count; i++) {
        if (given[i].dtype != wanted[i].dtype || given[i].rank != wanted[i].rank) return false;
        for (size_t axis = 0; axis < wanted[i].rank; axis++) {
            if (!given[i].shape || given[i].shape[axis] != wanted[i].shape[axis]) return false;
        }
    }
    return true;
}

static gfxtune_status choose_variant(const gfxtune_tensors *given, const Variant **chosen,
                                     gfxtune_error *error) {
    const Variant *variants = bundle()->variants;
    const gfxtune_tensors *first = &variants[0].signature;
    size_t input_count = given->inputs ? given->input_count : 0;
    size_t output_count = given->outputs ? given->output_count : 0;
    if (input_count != first->input_count || output_count != first->output_count) {
        return fail(error, GFXTUNE_BAD_ARGUMENT,
                    "the model has %zu inputs and %zu outputs, but was given %zu and %zu",
                    first->input_count, first->output_count, input_count, output_count);
    }
    for (size_t i = 0; i < bundle()->variant_count; i++) {
        if (have_same_types(given->inputs, variants[i].signature.inputs, input_count)) {
            *chosen = &variants[i];
            return GFXTUNE_OK;
        }
    }
    fail(error, GFXTUNE_BAD_ARGUMENT, "the inputs are ");
    add_types_to_message(error, given->inputs, input_count);
    for (size_t i = 0; i < bundle()->variant_count; i++) {
        add_to_message(error, "%s", i ? " or " : ", but the bundle takes ");
        add_types_to_message(error, variants[i].signature.inputs, input_count);
    }
    return GFXTUNE_BAD_ARGUMENT;
}

static gfxtune_status check_tensor(const char *role, const gfxtune_tensor *given,
                                   const gfxtune_tensor *wanted, gfxtune_error *error) {
    if (given->name && strcmp(given->name, wanted->name) != 0) {
        return fail(error, GFXTUNE_BAD_ARGUMENT, "'%s' was given in the place of %s '%s'",
                    given->name, role, wanted->name);
    }
    if (!have_same_types(given, wanted, 1)) {
        fail(error, GFXTUNE_BAD_ARGUMENT, "%s '%s' must be ", role, wanted->name);
        add_types_to_message(error, wanted, 1);
        add_to_message(error, ", but is ");
        add_types_to_message(error, given, 1);
        return GFXTUNE_BAD_ARGUMENT;
    }
    if (given->bytes < wanted->bytes) {
        return fail(error, GFXTUNE_BAD_ARGUMENT, "%s '%s' needs %zu bytes, but has %zu", role,
                    wanted->name, wanted->bytes, given->bytes);
    }
    if (wanted->bytes && (!given->data || (uintptr_t)given->data % KERNEL_ALIGNMENT)) {
        return fail(error, GFXTUNE_BAD_ARGUMENT,
                    "%s '%s' must lie on the GPU at a multiple of %d bytes, but is at %p", role,
                    wanted->name, KERNEL_ALIGNMENT, given->data);
    }
    return GFXTUNE_OK;
}

/* Counts through the inputs, and then the outputs. */
static const gfxtune_tensor *tensor_at(const gfxtune_tensors *tensors, size_t number) {
    if (number < tensors->input_count) return &tensors->inputs[number];
    return &tensors->outputs[number - tensors->input_count];
}

static gfxtune_status check_tensors(const gfxtune_tensors *given, const gfxtune_tensors *wanted,
                                    gfxtune_error *error) {
    for (size_t i = 0; i < wanted->input_count + wanted->output_count; i++) {
        bool is_output = i >= wanted->input_count;
        const gfxtune_tensor *tensor = tensor_at(wanted, i);
        TRY(check_tensor(is_output ? "output" : "input", tensor_at(given, i), tensor, error));
        uintptr_t start = (uintptr_t)tensor_at(given, i)->data;
        for (size_t earlier = 0; is_output && tensor->bytes && earlier < i; earlier++) {
            const gfxtune_tensor *other = tensor_at(wanted, earlier);
            uintptr_t other_start = (uintptr_t)tensor_at(given, earlier)->data;
            /* An output that is an input has that input's name, and may stay where it is. */
            if (start == other_start && strcmp(tensor->name, other->name) == 0) continue;
            bool overlap =
                start < other_start + other->bytes && other_start < start + tensor->bytes;
            if (overlap && other->bytes) {
                return fail(error, GFXTUNE_BAD_ARGUMENT, "output '%s' overlaps '%s'", tensor->name,
                            other->name);
            }
        }
    }
    return GFXTUNE_OK;
}

static void *address_of(const Instance *instance, const gfxtune_tensors *tensors, Place place) {
    switch (place.region) {
    case IN_INPUT: return tensors->inputs[place.at].data;
    case IN_OUTPUT: return tensors->outputs[place.at].data;
    case IN_ARENA: return (char *)instance->arena + place.at;
    default: return (char *)instance->weights + place.at;
    }
}

static gfxtune_status launch_kernels(Instance *instance, const Variant *variant,
                                     const gfxtune_tensors *tensors, void *stream,
                                     gfxtune_error *error) {
    for (size_t i = 0; i < variant->launch_count; i++) {
        const Launch *launch = &variant->launches[i];
        for (size_t n = 0; n < launch->argument_count; n++) {
            Place place = variant->arguments[launch->first_argument + n];
            instance->addresses[n] = address_of(instance, tensors, place);
            instance->parameters[n] = &instance->addresses[n];
        }
        TRY(HIP(hipModuleLaunchKernel, instance->kernels[launch->kernel].function,
                launch->workgroups, 1, 1, launch->threads, 1, 1, 0, stream, instance->parameters,
                NULL));
    }
    return GFXTUNE_OK;
}

static gfxtune_status enqueue_run(Instance *instance, const Variant *variant,
                                  const gfxtune_tensors *tensors, void *stream,
                                  gfxtune_error *error) {
    TRY(launch_kernels(instance, variant, tensors, stream, error));
    for (size_t i = 0; i < variant->pass_through_count; i++) {
        PassThrough pair = variant->pass_throughs[i];
        void *source = tensors->inputs[pair.input].data;
        void *target = tensors->outputs[pair.output].data;
        size_t bytes = variant->signature.inputs[pair.input].bytes;
        if (target != source) TRY(HIP(hipMemcpyDtoDAsync, target, source, bytes, stream));
    }
    for (size_t i = 0; i < variant->index_check_count; i++) {
        const IndexCheck *check = &variant->index_checks[i];
        TRY(HIP(hipMemcpyDtoHAsync, (char *)instance->indices + check->host_offset,
                address_of(instance, tensors, check->place), check->bytes, stream));
    }
    return GFXTUNE_OK;
}

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + (double)now.tv_nsec * 1e-9;
}

/* It polls, since HIP's blocking calls can return milliseconds late, and have no deadline. */
static gfxtune_status wait_for(Instance *instance, void *stream, gfxtune_error *error) {
    double give_up_s = now_s() + GFXTUNE_DEADLINE_S;
    for (;;) {
        /* The clock is read first, or a host that was suspended would blame the GPU. */
        bool is_overdue = now_s() > give_up_s;
        int code = hipStreamQuery(stream);
        instance->is_stuck = code == HIP_NOT_READY;
        if (code != HIP_NOT_READY) return status_of_hip(code, "hipStreamQuery", error);
        if (is_overdue) {
            return fail(error, GFXTUNE_TIMED_OUT, "the GPU has not finished after %g s",
                        (double)GFXTUNE_DEADLINE_S);
        }
    }
}

static gfxtune_status check_indices(const Instance *instance, const Variant *variant,
                                    gfxtune_error *error) {
    for (size_t i = 0; i < variant->index_check_count; i++) {
        const IndexCheck *check = &variant->index_checks[i];
        const unsigned char *indices = (unsigned char *)instance->indices + check->host_offset;
        size_t count = check->bytes / element_bytes(check->dtype);
        for (size_t n = 0; n < count; n++) {
            double index = element_at(indices, check->dtype, n);
            if ((double)check->low <= index && index <= (double)check->high) continue;
            if (check->complaint) {
                return fail(error, GFXTUNE_INDEX_OUT_OF_RANGE, "%s", check->complaint);
            }
            return fail(error, GFXTUNE_INDEX_OUT_OF_RANGE,
                        "input '%s' holds the index %.16g at element %zu, which is out of the"
                        " range %" PRId64 "..%" PRId64 " of the table in %s",
                        variant->signature.inputs[check->place.at].name, index, n, check->low,
                        check->high, check->layer);
        }
    }
    return GFXTUNE_OK;
}

/* ---- Loading ---- */

static size_t larger(size_t first, size_t second) { return first > second ? first : second; }

static size_t smaller(size_t first, size_t second) { return first < second ? first : second; }

/* Without its features: gfx90a, for gfx90a:sramecc+:xnack-. */
static gfxtune_status arch_of(int device, char arch[HIP_ARCH_BYTES], gfxtune_error *error) {
    uint64_t properties[512] = {0}; /* larger than hipDeviceProp_t, and aligned like it */
    size_t offset = HIP_ARCH_OFFSET;
    if (hipGetDevicePropertiesR0600) {
        offset = HIP_ARCH_OFFSET_R0600;
        TRY(HIP(hipGetDevicePropertiesR0600, properties, device));
    } else {
        TRY(HIP(hipGetDeviceProperties, properties, device));
    }
    memcpy(arch, (char *)properties + offset, HIP_ARCH_BYTES);
    arch[HIP_ARCH_BYTES - 1] = '\0';
    arch[strcspn(arch, ":")] = '\0';
    return GFXTUNE_OK;
}

static gfxtune_status choose_device(int wanted, int *chosen, gfxtune_error *error) {
    int count = 0;
    int code = hipInit(0);
    if (code == 0) code = hipGetDeviceCount(&count);
    if (code != 0) {
        return fail(error, GFXTUNE_NO_DEVICE, "no usable AMD GPU: %s (%d)", hipGetErrorString(code),
                    code);
    }
    if (wanted < GFXTUNE_ANY_DEVICE || wanted >= count) {
        return fail(error, GFXTUNE_NO_DEVICE, "there is no device %d: HIP lists %d", wanted, count);
    }
    gfxtune_error others = {""};
    for (int device = 0; device < count; device++) {
        if (wanted != GFXTUNE_ANY_DEVICE && wanted != device) continue;
        char arch[HIP_ARCH_BYTES];
        TRY(arch_of(device, arch, error));
        if (strcmp(arch, bundle()->arch) == 0) {
            *chosen = device;
            return GFXTUNE_OK;
        }
        const char *separator = others.message[0] ? " and " : "";
        add_to_message(&others, "%sdevice %d is %s", separator, device, arch);
    }
    return fail(error, GFXTUNE_NO_DEVICE, "the kernels are for %s, but %s", bundle()->arch,
                others.message);
}

/* Makes the instance's device the thread's. `leave_device` undoes that. */
static gfxtune_status enter_device(const Instance *instance, int *previous, gfxtune_error *error) {
    TRY(HIP(hipGetDevice, previous));
    return *previous == instance->device ? GFXTUNE_OK : HIP(hipSetDevice, instance->device);
}

static void leave_device(const Instance *instance, int previous) {
    if (previous != instance->device) hipSetDevice(previous);
}

/* Nothing is of size 0, for which the allocators may give NULL. */
static gfxtune_status allocate(Instance *instance, gfxtune_error *error) {
    const Bundle *all = bundle();
    instance->kernels = (LoadedKernel *)calloc(all->kernel_count + 1, sizeof(LoadedKernel));
    instance->addresses = (void **)calloc(all->most_arguments + 1, sizeof(void *));
    instance->parameters = (void **)calloc(all->most_arguments + 1, sizeof(void *));
    if (!instance->kernels || !instance->addresses || !instance->parameters) {
        return no_host_memory(error);
    }
    size_t staging_bytes = all->weights_file.part_bytes;
    for (size_t i = 0; i < all->variant_count; i++) {
        staging_bytes = larger(staging_bytes, 2 * all->variants[i].self_check.bytes);
    }
    TRY(HIP(hipStreamCreateWithFlags, &instance->stream, HIP_STREAM_NON_BLOCKING));
    TRY(HIP(hipMalloc, &instance->arena, larger(all->arena_bytes, 1)));
    TRY(HIP(hipMalloc, &instance->weights, larger(all->weights_file.device_bytes, 1)));
    TRY(HIP(hipHostMalloc, &instance->indices, larger(all->index_bytes, 1), HIP_HOST_COHERENT));
    return HIP(hipHostMalloc, &instance->staging, staging_bytes, HIP_HOST_COHERENT);
}

static gfxtune_status load_kernel(const char *folder, const Kernel *kernel, LoadedKernel *loaded,
                                  gfxtune_error *error) {
    loaded->image = (unsigned char *)malloc(kernel->code_object.bytes);
    if (!loaded->image) return no_host_memory(error);
    TRY(read_checked(folder, &kernel->code_object, loaded->image, error));
    TRY(HIP(hipModuleLoadData, &loaded->module, loaded->image));
    return HIP(hipModuleGetFunction, &loaded->function, loaded->module, kernel->name);
}

/* The file is read once, a part at a time, so the GPU gets the very bytes that were checked. */
static gfxtune_status upload_weights(Instance *instance, const char *folder, FILE *file,
                                     gfxtune_error *error) {
    const WeightsFile *wanted = &bundle()->weights_file;
    unsigned char *part = (unsigned char *)instance->staging;
    for (size_t start = 0; start < wanted->file_bytes; start += wanted->part_bytes) {
        size_t bytes = smaller(wanted->part_bytes, wanted->file_bytes - start);
        if (fread(part, 1, bytes, file) != bytes ||
            crc32_of(part, bytes) != wanted->crc32s[start / wanted->part_bytes]) {
            return wrong_file(folder, wanted->path, error);
        }
        for (size_t i = 0; i < wanted->weight_count; i++) {
            const Weight *weight = &wanted->weights[i];
            size_t from = larger(start, weight->file_offset);
            size_t to = smaller(start + bytes, weight->file_offset + weight->bytes);
            if (from >= to) continue;
            size_t device_offset = weight->device_offset + (from - weight->file_offset);
            TRY(HIP(hipMemcpyHtoDAsync, (char *)instance->weights + device_offset,
                    part + (from - start), to - from, instance->stream));
        }
        TRY(wait_for(instance, instance->stream, error));
    }
    return fgetc(file) == EOF ? GFXTUNE_OK : wrong_file(folder, wanted->path, error);
}

static gfxtune_status load_weights(Instance *instance, const char *folder, gfxtune_error *error) {
    FILE *file = NULL;
    TRY(open_file(folder, bundle()->weights_file.path, &file, error));
    gfxtune_status status = upload_weights(instance, folder, file, error);
    fclose(file);
    return status;
}

/* Runs the variant in the arena, on the inputs in `stored`, the self-check's file. Each output
 * arrives in `results` at the offset that its reference has in `stored`. */
static gfxtune_status run_samples(Instance *instance, const Variant *variant, unsigned char *stored,
                                  unsigned char *results, gfxtune_error *error) {
    size_t input_count = variant->signature.input_count;
    size_t count = input_count + variant->signature.output_count;
    gfxtune_tensor *all = (gfxtune_tensor *)calloc(count, sizeof(gfxtune_tensor));
    if (!all) return no_host_memory(error);
    for (size_t i = 0; i < count; i++) {
        all[i] = *tensor_at(&variant->signature, i);
        all[i].data = (char *)instance->arena + variant->samples[i].arena_offset;
    }
    gfxtune_tensors tensors = {all, input_count, all + input_count, count - input_count};
    gfxtune_status status = GFXTUNE_OK;
    for (size_t i = 0; i < input_count && status == GFXTUNE_OK; i++) {
        if (all[i].bytes == 0) continue;
        status = HIP(hipMemcpyHtoDAsync, all[i].data, stored + variant->samples[i].file_offset,
                     all[i].bytes, instance->stream);
    }
    if (status == GFXTUNE_OK) {
        status = launch_kernels(instance, variant, &tensors, instance->stream, error);
    }
    for (size_t i = input_count; i < count && status == GFXTUNE_OK; i++) {
        if (all[i].bytes == 0) continue;
        status = HIP(hipMemcpyDtoHAsync, results + variant->samples[i].file_offset, all[i].data,
                     all[i].bytes, instance->stream);
    }
    free(all);
    return status == GFXTUNE_OK ? wait_for(instance, instance->stream, error) : status;
}

static gfxtune_status self_check(Instance *instance, const char *folder, const Variant *variant,
                                 gfxtune_error *error) {
    unsigned char *stored = (unsigned char *)instance->staging;
    unsigned char *results = stored + variant->self_check.bytes;
    TRY(read_checked(folder, &variant->self_check, stored, error));
    TRY(run_samples(instance, variant, stored, results, error));
    for (size_t i = 0; i < variant->signature.output_count; i++) {
        const gfxtune_tensor *output = &variant->signature.outputs[i];
        const Sample *sample = &variant->samples[variant->signature.input_count + i];
        Comparison comparison;
        comparison.result = results + sample->file_offset;
        comparison.reference = stored + sample->file_offset;
        comparison.dtype = output->dtype;
        comparison.count = output->bytes / element_bytes(output->dtype);
        comparison.scale = sample->scale;
        comparison.tolerance = variant->tolerance;
        comparison.outliers = variant->outliers;
        gfxtune_error mismatch;
        if (compare(&comparison, &mismatch) != GFXTUNE_OK) {
            return fail(error, GFXTUNE_SELF_CHECK_FAILED,
                        "the bundle fails its self-check on device %d: in '%s', %s",
                        instance->device, output->name, mismatch.message);
        }
    }
    return GFXTUNE_OK;
}

static gfxtune_status load(Instance *instance, const char *folder, gfxtune_error *error) {
    TRY(allocate(instance, error));
    for (size_t i = 0; i < bundle()->kernel_count; i++) {
        TRY(load_kernel(folder, &bundle()->kernels[i], &instance->kernels[i], error));
    }
    TRY(load_weights(instance, folder, error));
    for (size_t i = 0; i < bundle()->variant_count; i++) {
        TRY(self_check(instance, folder, &bundle()->variants[i], error));
    }
    return GFXTUNE_OK;
}

static void free_what_loading_needed(Instance *instance) {
    if (instance->staging) hipHostFree(instance->staging);
    if (instance->stream) hipStreamDestroy(instance->stream);
    instance->staging = NULL;
    instance->stream = NULL;
}

/* hipFree waits for the GPU, so it comes before the kernels are unloaded. */
static void unload(Instance *instance) {
    if (instance->arena) hipFree(instance->arena);
    if (instance->weights) hipFree(instance->weights);
    if (instance->indices) hipHostFree(instance->indices);
    free_what_loading_needed(instance);
    for (size_t i = 0; instance->kernels && i < bundle()->kernel_count; i++) {
        if (instance->kernels[i].module) hipModuleUnload(instance->kernels[i].module);
        free(instance->kernels[i].image);
    }
}

/* ---- The functions of model.h ---- */

const gfxtune_tensors *GFXTUNE_NAME(signature)(size_t number) {
    return number < bundle()->variant_count ? &bundle()->variants[number].signature : NULL;
}

gfxtune_status GFXTUNE_NAME(create)(const char *folder, int device, Instance **created,
                                    gfxtune_error *error) {
    if (created) *created = NULL;
    if (!folder || !created) {
        return fail(error, GFXTUNE_BAD_ARGUMENT, "`folder` or `created` is NULL");
    }
    TRY(choose_device(device, &device, error));
    Instance *instance = (Instance *)calloc(1, sizeof(Instance));
    if (!instance) return no_host_memory(error);
    instance->device = device;
    int previous = 0;
    gfxtune_status status = enter_device(instance, &previous, error);
    if (status == GFXTUNE_OK) {
        status = load(instance, folder, error);
        if (status == GFXTUNE_OK) free_what_loading_needed(instance);
        leave_device(instance, previous);
    }
    if (status != GFXTUNE_OK) {
        GFXTUNE_NAME(destroy)(instance);
        return status;
    }
    *created = instance;
    return GFXTUNE_OK;
}

int GFXTUNE_NAME(device)(const Instance *instance) { return instance ? instance->device : -1; }

gfxtune_status GFXTUNE_NAME(run)(Instance *instance, const gfxtune_tensors *tensors, void *stream,
                                 gfxtune_error *error) {
    if (!instance || !tensors) {
        return fail(error, GFXTUNE_BAD_ARGUMENT, "the instance or the tensors are NULL");
    }
    const Variant *variant = NULL;
    TRY(choose_variant(tensors, &variant, error));
    TRY(check_tensors(tensors, &variant->signature, error));
    int previous = 0;
    TRY(enter_device(instance, &previous, error));
    gfxtune_status status = enqueue_run(instance, variant, tensors, stream, error);
    instance->latest = status == GFXTUNE_OK ? variant : NULL;
    leave_device(instance, previous);
    return status;
}

gfxtune_status GFXTUNE_NAME(wait)(Instance *instance, void *stream, gfxtune_error *error) {
    if (!instance) return fail(error, GFXTUNE_BAD_ARGUMENT, "the instance is NULL");
    int previous = 0;
    TRY(enter_device(instance, &previous, error));
    gfxtune_status status = wait_for(instance, stream, error);
    leave_device(instance, previous);
    if (status != GFXTUNE_OK || !instance->latest) return status;
    return check_indices(instance, instance->latest, error);
}

void GFXTUNE_NAME(destroy)(Instance *instance) {
    if (!instance) return;
    /* Freeing waits for the GPU, with no deadline. */
    if (!instance->is_stuck) {
        int previous = instance->device;
        enter_device(instance, &previous, NULL); /* After a fault, the host's memory still goes. */
        unload(instance);
        leave_device(instance, previous);
    }
    free(instance->kernels);
    free(instance->addresses);
    free(instance->parameters);
    free(instance);
}

/* ---- The tables of this model ---- */

