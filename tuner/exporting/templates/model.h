/* Runs a gfxtune bundle from C or C++. Compile model.c, and link with -lamdhip64.
 *
 * The names start with `model`: model_instance, model_create and so on. To have several
 * models in one program, give each a prefix of its own. Compile its model.c with
 * -DGFXTUNE_PREFIX=encoder, and include its header like this:
 *
 *     #define GFXTUNE_PREFIX encoder
 *     #include "encoder/model.h"
 */

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What all models share. Later releases may add values to the enums, but change nothing here. */
#ifndef GFXTUNE_TYPES
#define GFXTUNE_TYPES

typedef enum {
    GFXTUNE_OK = 0,
    GFXTUNE_BAD_ARGUMENT = 1,
    GFXTUNE_BAD_FILE = 2,  /* missing, or not the one that was exported with this model.c */
    GFXTUNE_NO_DEVICE = 3, /* none, or none of the architecture that the kernels are for */
    GFXTUNE_OUT_OF_MEMORY = 4,
    GFXTUNE_HIP_FAILED = 5,
    GFXTUNE_TIMED_OUT = 6,
    GFXTUNE_SELF_CHECK_FAILED = 7,
    GFXTUNE_INDEX_OUT_OF_RANGE = 8
} gfxtune_status;

/* A function that fails says why in here, unless it was given NULL. */
typedef struct {
    char message[1024];
} gfxtune_error;

typedef enum {
    GFXTUNE_FLOAT32 = 1,
    GFXTUNE_FLOAT16 = 2,
    GFXTUNE_BFLOAT16 = 3,
    GFXTUNE_INT64 = 4,
    GFXTUNE_INT32 = 5,
    GFXTUNE_INT16 = 6,
    GFXTUNE_INT8 = 7,
    GFXTUNE_UINT8 = 8,
    GFXTUNE_BOOL = 9
} gfxtune_dtype;

/* A dense tensor in row-major order. */
typedef struct {
    const char *name; /* In a run it may be NULL; if not, it is checked. */
    gfxtune_dtype dtype;
    size_t rank;
    const int64_t *shape;
    size_t bytes; /* In a run, how many there are at `data`: at least what the shape needs. */
    void *data;   /* On the model's GPU, at a multiple of 16 bytes. NULL will do if it is empty. */
} gfxtune_tensor;

/* The inputs and outputs of a run, each in the model's order. */
typedef struct {
    const gfxtune_tensor *inputs;
    size_t input_count;
    const gfxtune_tensor *outputs;
    size_t output_count;
} gfxtune_tensors;

/* The first GPU of the architecture that the kernels are for. */
#define GFXTUNE_ANY_DEVICE (-1)

#define GFXTUNE_PASTE(prefix, name) prefix##_##name
#define GFXTUNE_JOIN(prefix, name) GFXTUNE_PASTE(prefix, name)
#define GFXTUNE_NAME(name) GFXTUNE_JOIN(GFXTUNE_PREFIX, name)

#endif

#ifndef GFXTUNE_PREFIX
#define GFXTUNE_PREFIX model
#endif

/* A bundle on a GPU. It has one working memory, so its runs must not overlap: keep them on one
 * stream, and make one call at a time. Separate instances are independent. */
struct GFXTUNE_NAME(instance);

/* The tensors of each set of shapes that the bundle takes, counted from 0; after the last, NULL.
 * Their `data` is NULL. Copy them, and fill that in. */
const gfxtune_tensors *GFXTUNE_NAME(signature)(size_t number);

/* Loads the bundle in `folder` on HIP's device of that number. It checks the architecture and the
 * files, and runs the self-check. After a failure, `*created` is NULL. */
gfxtune_status GFXTUNE_NAME(create)(const char *folder, int device,
                                    struct GFXTUNE_NAME(instance) **created, gfxtune_error *error);

/* HIP's number of its GPU, or -1 for NULL. No function here changes the thread's current device. */
int GFXTUNE_NAME(device)(const struct GFXTUNE_NAME(instance) *instance);

/* Puts a run on `stream`, a hipStream_t or NULL. It neither waits nor allocates. The inputs'
 * shapes choose the kernels. An output must not overlap another tensor. */
gfxtune_status GFXTUNE_NAME(run)(struct GFXTUNE_NAME(instance) *instance,
                                 const gfxtune_tensors *tensors, void *stream,
                                 gfxtune_error *error);

/* Waits for the stream of the latest run, and reports an index that was out of range in that run.
 * Such an index gives wrong outputs but no stray access, and the instance stays usable. */
gfxtune_status GFXTUNE_NAME(wait)(struct GFXTUNE_NAME(instance) *instance, void *stream,
                                  gfxtune_error *error);

/* Waits for the GPU, and frees everything. It takes NULL. If the latest wait timed out, it leaves
 * what the GPU may still be using. */
void GFXTUNE_NAME(destroy)(struct GFXTUNE_NAME(instance) *instance);

#ifndef GFXTUNE_KEEP_PREFIX
#undef GFXTUNE_PREFIX
#endif

#ifdef __cplusplus
}
#endif
