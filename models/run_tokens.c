/* Runs an exported text model on one sequence, and writes its first output's bytes to stdout.
 *
 *   tvm-cutlass export out/minilm -o bundle
 *   export PKG_CONFIG_PATH=$PWD/bundle/lib/pkgconfig
 *   gcc models/run_tokens.c $(pkg-config --cflags --libs tvm-cutlass) -o run_tokens
 *   ./run_tokens bundle/model 101 7592 102 > vector.bin
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <tvm_cutlass.h>

static void check(tvm_cutlass_status status) {
  if (status == TVM_CUTLASS_OK) return;
  fprintf(stderr, "Error %d: %s\n", status, tvm_cutlass_last_error());
  exit(1);
}

static size_t bytes_of(const DLTensor* tensor) {
  size_t bytes = tensor->dtype.bits / 8;
  for (int axis = 0; axis < tensor->ndim; ++axis) bytes *= tensor->shape[axis];
  return bytes;
}

int main(int argc, char** argv) {
  if (argc < 3) return fprintf(stderr, "Usage: %s FOLDER TOKEN_ID...\n", argv[0]), 2;
  tvm_cutlass_model* model;
  check(tvm_cutlass_open(argv[1], 0, &model));
  const size_t input_count = tvm_cutlass_input_count(model);
  const size_t output_count = tvm_cutlass_output_count(model);
  DLTensor* inputs = calloc(input_count + output_count, sizeof(DLTensor));
  DLTensor* outputs = inputs + input_count;
  const DLDevice host = {kDLCPU, 0};

  /* The mask is all ones, and the token types are all zeros. */
  int64_t shape[] = {1, argc - 2};
  for (size_t i = 0; i < input_count; ++i) {
    const char* name = tvm_cutlass_input(model, i)->name;
    int64_t* values = malloc(shape[1] * sizeof(int64_t));
    for (int n = 0; n < shape[1]; ++n) {
      values[n] = strcmp(name, "input_ids") ? !strcmp(name, "attention_mask") : atoll(argv[2 + n]);
    }
    inputs[i] = (DLTensor){values, host, 2, {kDLInt, 64, 1}, shape, NULL, 0};
  }
  for (size_t i = 0; i < output_count; ++i) {
    const tvm_cutlass_spec* spec = tvm_cutlass_output(model, i);
    int64_t* sizes = malloc(spec->ndim * sizeof(int64_t));
    check(tvm_cutlass_output_shape(model, inputs, input_count, i, sizes));
    outputs[i] = (DLTensor){NULL, host, spec->ndim, spec->dtype, sizes, NULL, 0};
    outputs[i].data = malloc(bytes_of(&outputs[i]));
  }

  check(tvm_cutlass_run(model, inputs, input_count, outputs, output_count, NULL));
  fwrite(outputs[0].data, 1, bytes_of(&outputs[0]), stdout);

  tvm_cutlass_close(model);
  for (size_t i = 0; i < input_count; ++i) free(inputs[i].data);
  for (size_t i = 0; i < output_count; ++i) free(outputs[i].data), free(outputs[i].shape);
  free(inputs);
  return 0;
}
