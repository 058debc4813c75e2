// The few functions of TensorFlow's C API that the op uses, found in the running process. The build
// therefore needs no TensorFlow, and the library is not tied to one release of it.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

namespace varseq::tf {

struct Status;
struct Tensor;
struct OpBuilder;
struct KernelBuilder;
struct Construction;
struct Context;
struct ShapeContext;

enum DataType : int { kFloat = 1, kInt32 = 3 };
enum Code : int { kOk = 0, kInvalidArgument = 3, kResourceExhausted = 8, kInternal = 13 };

inline bool all_found = true;

inline void* find(const char* name) {
#if defined(__APPLE__)
  static void* library = dlopen("@rpath/libtensorflow_framework.2.dylib", RTLD_NOW | RTLD_NOLOAD);
#else
  static void* library = dlopen("libtensorflow_framework.so.2", RTLD_NOW | RTLD_NOLOAD);
#endif
  void* function = dlsym(library ? library : RTLD_DEFAULT, name);
  if (!function) all_found = false;
  return function;
}

#define VARSEQ_TF(Result, name, ...) \
  static const auto name = reinterpret_cast<Result (*)(__VA_ARGS__)>(find("TF_" #name))

VARSEQ_TF(Status*, NewStatus, void);
VARSEQ_TF(void, DeleteStatus, Status*);
VARSEQ_TF(void, SetStatus, Status*, Code, const char*);
VARSEQ_TF(Code, GetCode, const Status*);
VARSEQ_TF(const char*, Message, const Status*);

VARSEQ_TF(Tensor*, NewTensor, DataType, const std::int64_t*, int, void*, std::size_t,
          void (*)(void*, std::size_t, void*), void*);
VARSEQ_TF(void, DeleteTensor, Tensor*);
VARSEQ_TF(int, NumDims, const Tensor*);
VARSEQ_TF(std::int64_t, Dim, const Tensor*, int);
VARSEQ_TF(void*, TensorData, const Tensor*);

VARSEQ_TF(OpBuilder*, NewOpDefinitionBuilder, const char*);
VARSEQ_TF(void, OpDefinitionBuilderAddAttr, OpBuilder*, const char*);
VARSEQ_TF(void, OpDefinitionBuilderAddInput, OpBuilder*, const char*);
VARSEQ_TF(void, OpDefinitionBuilderAddOutput, OpBuilder*, const char*);
VARSEQ_TF(void, OpDefinitionBuilderSetShapeInferenceFunction, OpBuilder*, void (*)(ShapeContext*, Status*));
VARSEQ_TF(void, ShapeInferenceContextSetUnknownShape, ShapeContext*, Status*);
VARSEQ_TF(void, RegisterOpDefinition, OpBuilder*, Status*);

VARSEQ_TF(KernelBuilder*, NewKernelBuilder, const char*, const char*, void* (*)(Construction*),
          void (*)(void*, Context*), void (*)(void*));
VARSEQ_TF(void, RegisterKernelBuilder, const char*, KernelBuilder*, Status*);
VARSEQ_TF(void, OpKernelConstruction_GetAttrInt64, Construction*, const char*, std::int64_t*, Status*);
VARSEQ_TF(void, OpKernelConstruction_GetAttrBool, Construction*, const char*, unsigned char*, Status*);
VARSEQ_TF(void, OpKernelConstruction_GetAttrFloat, Construction*, const char*, float*, Status*);
VARSEQ_TF(void, OpKernelConstruction_Failure, Construction*, Status*);
VARSEQ_TF(void, GetInput, Context*, int, Tensor**, Status*);
VARSEQ_TF(void, SetOutput, Context*, int, const Tensor*, Status*);
VARSEQ_TF(void, OpKernelContext_Failure, Context*, Status*);

#undef VARSEQ_TF

}  // namespace varseq::tf
