// Enough of libcuda.so.1 for the real cuda-python bindings to call. FAKE_* variables describe it.
// Graph 7 holds two launches of one kernel, a kernel with no function, and a memset.
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static int setting(const char* name) { return atoi(getenv(name)); }

int cuInit(unsigned flags) { return flags ? 1 : setting("FAKE_INIT"); }

int cuDriverGetVersion(int* version) { return *version = setting("FAKE_VERSION"), 0; }

int cuDeviceGet(int* device, int index) { return *device = index, 0; }

int cuDeviceGetName(char* name, int size, int device) {
  return strncpy(name, "Fake H100", size), device;
}

int cuDeviceGetAttribute(int* value, int kind, int device) {
  const int capability = setting("FAKE_CAPABILITY");
  *value = kind == 75 ? capability / 10 : kind == 76 ? capability % 10 : kind == 16 ? 132 : -1;
  return device;
}

int cuGraphGetNodes(uintptr_t graph, uintptr_t* nodes, size_t* count) {
  for (size_t i = 0; nodes && i < *count; ++i) nodes[i] = i + 1;
  return *count = 4, graph != 7;
}

int cuGraphNodeGetType(uintptr_t node, int* type) { return *type = node == 4 ? 2 : 0, 0; }

int cuGraphKernelNodeGetParams(uintptr_t node, uintptr_t* function) {
  return *function = node < 3 ? 99 : 0, 0;
}

int cuFuncGetName(const char** name, uintptr_t function) {
  return *name = "norm_kernel", function != 99;
}

// The memory of process FAKE_PROCESS is at 4096 times that number, and its handle repeats the number.
typedef struct {
  char bytes[64];
} Handle;

int cuMemAlloc(uintptr_t* at, size_t size) { return *at = 4096 * setting("FAKE_PROCESS"), !size; }

int cuMemsetD8(uintptr_t at, unsigned char value, size_t size) { return !at || value || !size; }

int cuCtxSynchronize(void) { return 0; }

int cuIpcGetMemHandle(Handle* handle, uintptr_t at) { return memset(handle, at / 4096, 64), 0; }

int cuIpcOpenMemHandle(uintptr_t* at, Handle handle, unsigned flags) {
  if (flags != 1 || handle.bytes[0] == setting("FAKE_PROCESS")) return 1;
  return *at = 4096 * handle.bytes[63], handle.bytes[0] == 9 ? 217 : 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* why) {
  (void)version, (void)flags, (void)why;
#define OFFER(symbol) \
  if (!strcmp(name, #symbol)) return *function = (void*)symbol, 0
  OFFER(cuInit);
  OFFER(cuDriverGetVersion);
  OFFER(cuDeviceGet);
  OFFER(cuDeviceGetName);
  OFFER(cuDeviceGetAttribute);
  OFFER(cuGraphGetNodes);
  OFFER(cuGraphNodeGetType);
  OFFER(cuGraphKernelNodeGetParams);
  OFFER(cuFuncGetName);
  OFFER(cuMemAlloc);
  OFFER(cuMemsetD8);
  OFFER(cuCtxSynchronize);
  OFFER(cuIpcGetMemHandle);
  OFFER(cuIpcOpenMemHandle);
  return *function = NULL, 0;
}
