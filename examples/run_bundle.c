/* Runs a bundle from C, on files of raw elements: one for each input, then one for each output.
 *
 *     cc -O2 -I bundle run_bundle.c bundle/model.c -L /opt/rocm/lib -lamdhip64 -o run_bundle
 *     ./run_bundle bundle image.bin logits.bin
 *
 * Of several sets of shapes, it takes the first.
 */

#include <stdio.h>
#include <stdlib.h>

#include "model.h"

/* With ROCm's headers installed, include <hip/hip_runtime_api.h> instead. */
int hipSetDevice(int device);
int hipMalloc(void **address, size_t bytes);
int hipFree(void *address);
int hipMemcpyHtoD(void *target, void *source, size_t bytes);
int hipMemcpyDtoH(void *target, void *source, size_t bytes);

static void require(int condition, const char *subject, const char *complaint) {
    if (condition) return;
    fprintf(stderr, "%s: %s\n", subject, complaint);
    exit(1);
}

static void read_input(const char *path, const gfxtune_tensor *input) {
    FILE *file = fopen(path, "rb");
    void *host = malloc(input->bytes + 1);
    require(file && host, path, "cannot read it");
    require(fread(host, 1, input->bytes + 1, file) == input->bytes, path, "not the input's size");
    require(hipMemcpyHtoD(input->data, host, input->bytes) == 0, path, "cannot upload it");
    fclose(file);
    free(host);
}

static void write_output(const char *path, const gfxtune_tensor *output) {
    FILE *file = fopen(path, "wb");
    void *host = malloc(output->bytes + 1);
    require(file && host, path, "cannot write it");
    require(hipMemcpyDtoH(host, output->data, output->bytes) == 0, path, "cannot download it");
    size_t written = fwrite(host, 1, output->bytes, file);
    require(fclose(file) == 0 && written == output->bytes, path, "cannot write it");
    free(host);
}

int main(int argc, char **argv) {
    const gfxtune_tensors *signature = model_signature(0);
    size_t input_count = signature->input_count;
    size_t count = input_count + signature->output_count;
    require((size_t)argc == 2 + count, "usage", "run_bundle BUNDLE INPUT... OUTPUT...");
    const char *folder = argv[1];
    char **paths = argv + 2;

    struct model_instance *model;
    gfxtune_error error;
    gfxtune_status status = model_create(folder, GFXTUNE_ANY_DEVICE, &model, &error);
    require(status == GFXTUNE_OK, folder, error.message);
    require(hipSetDevice(model_device(model)) == 0, folder, "cannot select its GPU");

    gfxtune_tensor all[count];
    for (size_t i = 0; i < count; i++) {
        all[i] = i < input_count ? signature->inputs[i] : signature->outputs[i - input_count];
        require(hipMalloc(&all[i].data, all[i].bytes) == 0, all[i].name, "no memory on the GPU");
    }
    for (size_t i = 0; i < input_count; i++) read_input(paths[i], &all[i]);

    gfxtune_tensors tensors = {all, input_count, all + input_count, signature->output_count};
    void *stream = NULL;
    require(model_run(model, &tensors, stream, &error) == GFXTUNE_OK, folder, error.message);
    require(model_wait(model, stream, &error) == GFXTUNE_OK, folder, error.message);

    for (size_t i = input_count; i < count; i++) write_output(paths[i], &all[i]);
    for (size_t i = 0; i < count; i++) hipFree(all[i].data);
    model_destroy(model);
    return 0;
}
