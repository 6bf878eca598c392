// A stand-in libcuda.so.1 for the real cuda-bindings. See standin.h.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>

#define E_INVALID_VALUE CUDA_ERROR_INVALID_VALUE
#define E_OUT_OF_MEMORY CUDA_ERROR_OUT_OF_MEMORY
#define E_NOT_INITIALIZED CUDA_ERROR_NOT_INITIALIZED
#define E_NO_DEVICE CUDA_ERROR_NO_DEVICE
#define E_INVALID_HANDLE CUDA_ERROR_INVALID_HANDLE
#define E_NOT_READY CUDA_ERROR_NOT_READY
#define E_ALREADY_REGISTERED CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED
#define E_CAPTURE_UNSUPPORTED CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
#define E_CAPTURE_INVALIDATED CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
#define E_CAPTURE_IMPLICIT CUDA_ERROR_STREAM_CAPTURE_IMPLICIT
#include "standin.h"

_Static_assert((int)CU_STREAM_CAPTURE_MODE_RELAXED == RELAXED, "capture modes");

enum { FOREIGN = MAX_DEVICES / 2 };

struct CUctx_st { int device; };
static struct CUctx_st contexts[MAX_DEVICES];
static __thread CUcontext stack[16];
static __thread int depth;

#define STARTED ENTER; if (!starter) return E_NOT_INITIALIZED
#define ON_DEVICE(device) \
  STARTED; if (!is_device(device)) REFUSE(CUDA_ERROR_INVALID_DEVICE, "no such device")
#define IN_CONTEXT                                                        \
  STARTED;                                                                \
  if (!depth) REFUSE(CUDA_ERROR_INVALID_CONTEXT, "no current context");   \
  int device __attribute__((unused)) = stack[depth - 1]->device

static int driver_version(void) { return setting("STANDIN_VERSION", CUDA_VERSION); }

// The bindings ask for every entry point by its plain name, and expect the header's newest form.
CUresult cuGetProcAddress(const char *symbol, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
  Dl_info self;
  dladdr(contexts, &self);
  void *library = dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  char newer[128];
  snprintf(newer, sizeof newer, "%s_v%d", symbol, strcmp(symbol, "cuCtxCreate") ? 2 : 4);
  *function = version > driver_version() ? NULL : dlsym(library, newer) ?: dlsym(library, symbol);
  if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) { ENTER; return start(); }
CUresult cuDriverGetVersion(int *version) { ENTER; *version = driver_version(); return 0; }
CUresult cuDeviceGetCount(int *count) { STARTED; *count = device_count(); return 0; }
CUresult cuDeviceGet(CUdevice *device, int index) { ON_DEVICE(index); *device = index; return 0; }

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  ON_DEVICE(device);
  snprintf(name, length, "Stand-in GPU %d", device);
  return 0;
}

CUresult cuDeviceGetPCIBusId(char *text, int length, CUdevice device) {
  ON_DEVICE(device);
  return bus_id(text, length, device);
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  ON_DEVICE(device);
  *bytes = total_memory(device);
  return 0;
}

// Device 0 has bfloat16 in hardware; the others do not.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  ON_DEVICE(device);
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = device ? 7 : 8; return 0;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = device ? 5 : 0; return 0;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 100 + device; return 0;
    default: REFUSE(E_INVALID_VALUE, "an attribute that the stand-in lacks");
  }
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
  ON_DEVICE(device);
  *flags = 0;
  *is_active = active[device];
  return 0;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ON_DEVICE(device);
  if (!active[device]) TRY(potentially_unsafe(call));
  active[device] = touched[device] = true;
  contexts[device].device = device;
  *context = &contexts[device];
  return 0;
}

// Another context than the primary one, as pycuda.autoinit makes. Its work is kept apart by
// filing it under a device number that no GPU has.
CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *params, unsigned flags, CUdevice device) {
  ON_DEVICE(device);
  contexts[FOREIGN + device].device = FOREIGN + device;
  *context = stack[depth++] = &contexts[FOREIGN + device];
  return 0;
}

CUresult cuCtxDestroy(CUcontext context) {
  IN_CONTEXT;
  depth -= stack[depth - 1] == context;
  return 0;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  STARTED;
  if (!context || depth == 16) REFUSE(CUDA_ERROR_INVALID_CONTEXT, "cannot push this context");
  stack[depth++] = context;
  return 0;
}

CUresult cuCtxPopCurrent(CUcontext *context) { IN_CONTEXT; *context = stack[--depth]; return 0; }
CUresult cuCtxGetDevice(CUdevice *result) { IN_CONTEXT; *result = device % FOREIGN; return 0; }
CUresult cuCtxSynchronize(void) { IN_CONTEXT; return synchronize(call, device); }

CUresult cuCtxSetCurrent(CUcontext context) {
  STARTED;
  depth -= depth > 0;
  if (context) stack[depth++] = context;
  return 0;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  STARTED;
  *context = depth ? stack[depth - 1] : NULL;
  return 0;
}

CUresult cuMemGetInfo(size_t *free_bytes, size_t *total) {
  IN_CONTEXT;
  return memory_info(device, free_bytes, total);
}

CUresult cuMemHostAlloc(void **result, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  return host_allocate(call, device, result, bytes, flags & CU_MEMHOSTALLOC_PORTABLE);
}

CUresult cuMemHostRegister(void *start, size_t bytes, unsigned flags) {
  IN_CONTEXT;
  return pin(call, device, start, bytes, flags & CU_MEMHOSTREGISTER_PORTABLE, false);
}

CUresult cuMemFreeHost(void *start) { IN_CONTEXT; return unpin(call, device, start, true); }
CUresult cuMemHostUnregister(void *start) { IN_CONTEXT; return unpin(call, device, start, false); }

// Asking is allowed anywhere, so its errors are answers and no violations.
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  STARTED;
  if (attribute != CU_POINTER_ATTRIBUTE_MEMORY_TYPE) REFUSE(E_INVALID_VALUE, "unknown attribute");
  if (!depth) return CUDA_ERROR_INVALID_CONTEXT;
  if (!overlapping((char *)address, 1)) return E_INVALID_VALUE;
  *(unsigned *)value = CU_MEMORYTYPE_HOST;
  return 0;
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void *source, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return copy_later(call, device, (Stream *)stream, (char *)target, source, bytes);
}

CUresult cuMemcpyDtoHAsync(void *target, CUdeviceptr source, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  return download_later(call, device, (Stream *)stream, target, (char *)source, bytes);
}

CUresult cuMemAlloc(CUdeviceptr *result, size_t bytes) {
  IN_CONTEXT;
  return device_allocate(call, device, (void **)result, bytes);
}

CUresult cuMemFree(CUdeviceptr start) { IN_CONTEXT; return device_free(call, device, (void *)start); }
CUresult cuStreamDestroy(CUstream stream) { IN_CONTEXT; return 0; }

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr flag, cuuint32_t value, unsigned flags) {
  IN_CONTEXT;
  if (value != 1 || flags != CU_STREAM_WAIT_VALUE_GEQ) REFUSE(E_INVALID_VALUE, "an unknown wait");
  Pinned *p = overlapping((char *)flag, sizeof value);
  if (!p || !p->allocated) REFUSE(E_INVALID_VALUE, "not an address on the device");
  return hold(call, device, (Stream *)stream, (unsigned *)flag);
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  *stream = (CUstream)new_stream(device, !(flags & CU_STREAM_NON_BLOCKING));
  return 0;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
  IN_CONTEXT;
  return begin_capture(call, (Stream *)stream, mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph *graph) {
  IN_CONTEXT;
  *graph = NULL;
  return end_capture((Stream *)stream);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
  IN_CONTEXT;
  return capture_status(device, (Stream *)stream, (int *)status);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
  STARTED;
  *mode = exchange_mode(*mode);
  return 0;
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
  IN_CONTEXT;
  if (flags != CU_EVENT_DISABLE_TIMING) REFUSE(E_INVALID_VALUE, "a timed event is a slow fence");
  *event = (CUevent)new_event(device);
  return 0;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  return record(call, device, (Event *)event, (Stream *)stream);
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
  STARTED;
  Event *event = (Event *)handle;
  if (driver_version() < 12050) REFUSE(CUDA_ERROR_NOT_SUPPORTED, "this driver is too old");
  if (event->device != context->device) REFUSE(E_INVALID_HANDLE, "an event of another context");
  TRY(conflicts_with_capture(call, context->device, false));
  *event = (Event){context->device, copies, NULL};
  context_events++;
  return 0;
}

CUresult cuEventQuery(CUevent event) { IN_CONTEXT; return query(call, (Event *)event); }
CUresult cuEventSynchronize(CUevent event) { IN_CONTEXT; return wait_for(call, (Event *)event); }
