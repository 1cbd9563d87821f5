/* Runs a model that tvm-cutlass compiled, with no Python. `tvm-cutlass export` writes the bundle
 * that holds this header, the libraries and the model.
 *
 * Threads may share a model. Its calls run one after another, on whichever streams they come.
 * After any error but TVM_CUTLASS_FAILED, the next call is right.
 */
#ifndef TVM_CUTLASS_H_
#define TVM_CUTLASS_H_

#include <dlpack/dlpack.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  TVM_CUTLASS_OK = 0,
  TVM_CUTLASS_BAD_ARGUMENT = 1,  /* A null pointer, or a wrong count, dtype, device or layout. */
  TVM_CUTLASS_BAD_SHAPE = 2,     /* The build does not take this shape. */
  TVM_CUTLASS_BAD_VALUE = 3,     /* An index is outside its table, or a value does not convert. */
  TVM_CUTLASS_OVERFLOW = 4,      /* A value outgrew its type. The outputs are written even so. */
  TVM_CUTLASS_BAD_FOLDER = 5,    /* A file is missing, damaged, or of another release or CPU. */
  TVM_CUTLASS_NO_GPU = 6,        /* There is no driver, or no such GPU, or it is of another kind. */
  TVM_CUTLASS_OUT_OF_MEMORY = 7, /* On the GPU or on the host. */
  TVM_CUTLASS_FAILED = 8         /* Any other error of CUDA or TVM. */
} tvm_cutlass_status;

typedef struct tvm_cutlass_model tvm_cutlass_model;

struct CUstream_st; /* cudaStream_t and CUstream are pointers to this. */

/* An input or an output. It lasts as long as its model, and later releases may add fields. */
typedef struct {
  const char* name;
  DLDataType dtype;
  int32_t ndim;
  const int64_t* min_shape;      /* Its shape when every dynamic dimension is at its least. */
  const int64_t* max_shape;      /* Its shape when every dynamic dimension is at its most. */
  const char* const* dimensions; /* Each axis's name, such as "batch", or NULL if it is fixed. */
} tvm_cutlass_spec;

/* Loads a compiled folder onto a GPU, with all the memory that its largest shapes need. On an
 * error, *model is NULL. */
tvm_cutlass_status tvm_cutlass_open(const char* folder, int device, tvm_cutlass_model** model);

/* Waits for the queued calls, and frees the model. It may be NULL. No other thread may be in it. */
void tvm_cutlass_close(tvm_cutlass_model* model);

/* The getters give 0 for a null model, and NULL for an index past the last. */
size_t tvm_cutlass_input_count(const tvm_cutlass_model* model);
size_t tvm_cutlass_output_count(const tvm_cutlass_model* model);
const tvm_cutlass_spec* tvm_cutlass_input(const tvm_cutlass_model* model, size_t index);
const tvm_cutlass_spec* tvm_cutlass_output(const tvm_cutlass_model* model, size_t index);

/* Writes the `ndim` sizes of an output, for inputs of these shapes. Their data is not read. This
 * also captures the CUDA graph of those shapes, which their first run would otherwise do. */
tvm_cutlass_status tvm_cutlass_output_shape(tvm_cutlass_model* model, const DLTensor* inputs,
                                            size_t input_count, size_t index, int64_t* shape);

/* Runs the model on `stream`, which may be NULL for the default one.
 *
 * An input may have any dtype that converts. On the GPU it may have any strides, and on the host it
 * is dense. An output is dense, with the dtype of its spec and the shape for these inputs.
 *
 * If the outputs are all on the host, the call waits for them. If they are all on the GPU, it stays
 * queued. Either way, inputs on the host may be written again as soon as it returns. */
tvm_cutlass_status tvm_cutlass_run(tvm_cutlass_model* model, const DLTensor* inputs,
                                   size_t input_count, const DLTensor* outputs, size_t output_count,
                                   struct CUstream_st* stream);

/* Waits for the queued calls, and gives TVM_CUTLASS_OVERFLOW if one of them overflowed. */
tvm_cutlass_status tvm_cutlass_synchronize(tvm_cutlass_model* model);

/* The cause and the remedy of this thread's last error. The text lasts until its next one. */
const char* tvm_cutlass_last_error(void);

#ifdef __cplusplus
}
#endif

#endif /* TVM_CUTLASS_H_ */
