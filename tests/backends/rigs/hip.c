// A stand-in libamdhip64.so. See standin.h.
#define _GNU_SOURCE
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>

#define E_INVALID_VALUE hipErrorInvalidValue
#define E_OUT_OF_MEMORY hipErrorOutOfMemory
#define E_NOT_INITIALIZED hipErrorNotInitialized
#define E_NO_DEVICE hipErrorNoDevice
#define E_INVALID_HANDLE hipErrorInvalidHandle
#define E_NOT_READY hipErrorNotReady
#define E_ALREADY_REGISTERED hipErrorHostMemoryAlreadyRegistered
#define E_CAPTURE_UNSUPPORTED hipErrorStreamCaptureUnsupported
#define E_CAPTURE_INVALIDATED hipErrorStreamCaptureInvalidated
#define E_CAPTURE_IMPLICIT hipErrorStreamCaptureImplicit
#include "standin.h"

_Static_assert((int)hipStreamCaptureModeRelaxed == RELAXED, "capture modes");
_Static_assert(sizeof(hipPointerAttribute_t) == 32, "the backend's buffer for it");
_Static_assert(sizeof(hipDeviceProp_t) == 1472, "the backend's buffer for it");

static __thread int device;
static __thread hipError_t last_error;

// Any call starts the runtime, and any failure stays with the thread until it is fetched.
#define ANSWER(result)                                                \
  ENTER;                                                              \
  hipError_t error = start() ?: (result);                             \
  if (error) last_error = error;                                      \
  return error
#define ANSWER_FOR(index, result) \
  ANSWER(is_device(index) ? (result) : violation(call, "no such device", hipErrorInvalidDevice))

hipError_t hipGetLastError(void) {
  hipError_t error = last_error;
  last_error = hipSuccess;
  return error;
}

const char *hipGetErrorName(hipError_t error) {
  switch (error) {
    case hipErrorInvalidValue: return "hipErrorInvalidValue";
    case hipErrorOutOfMemory: return "hipErrorOutOfMemory";
    case hipErrorNoDevice: return "hipErrorNoDevice";
    default: return "hipErrorUnknown";
  }
}

hipError_t hipRuntimeGetVersion(int *version) {
  ANSWER((*version = setting("STANDIN_VERSION", HIP_VERSION), 0));
}

hipError_t hipGetDeviceCount(int *count) { ANSWER((*count = device_count(), 0)); }
hipError_t hipGetDevice(int *result) { ANSWER((*result = device, 0)); }
hipError_t hipSetDevice(int index) { ANSWER_FOR(index, (device = index, 0)); }
hipError_t hipDeviceSynchronize(void) { ANSWER(synchronize(call, device)); }

hipError_t hipDevicePrimaryCtxGetState(hipDevice_t index, unsigned *flags, int *is_active) {
  ANSWER_FOR(index, (*flags = 0, *is_active = active[index], 0));
}

// Device 0 has bfloat16 in hardware; the others do not.
static int describe(hipDeviceProp_t *properties, int index) {
  memset(properties, 0x7f, sizeof *properties);  // so that a wrong offset shows
  sprintf(properties->name, "Stand-in GPU %d", index);
  strcpy(properties->gcnArchName, index ? "gfx1030" : "gfx942:sramecc+:xnack-");
  properties->totalGlobalMem = total_memory(index);
  properties->multiProcessorCount = 100 + index;
  return 0;
}

hipError_t hipGetDeviceProperties(hipDeviceProp_t *properties, int index) {
  ANSWER_FOR(index, describe(properties, index));
}

hipError_t hipDeviceGetPCIBusId(char *text, int length, int index) {
  ANSWER_FOR(index, bus_id(text, length, index));
}

hipError_t hipMemGetInfo(size_t *free_bytes, size_t *total) {
  ANSWER(memory_info(device, free_bytes, total));
}

hipError_t hipHostMalloc(void **result, size_t bytes, unsigned flags) {
  ANSWER(host_allocate(call, device, result, bytes, flags & hipHostMallocPortable));
}

hipError_t hipHostRegister(void *address, size_t bytes, unsigned flags) {
  ANSWER(pin(call, device, address, bytes, flags & hipHostRegisterPortable, false));
}

hipError_t hipHostFree(void *address) { ANSWER(unpin(call, device, address, true)); }
hipError_t hipHostUnregister(void *address) { ANSWER(unpin(call, device, address, false)); }

// Releases differ on unknown memory: an error as the header says, or a type of its own.
static int attributes_of(hipPointerAttribute_t *attributes, const void *address) {
  bool known = overlapping(address, 1);
  *attributes = (hipPointerAttribute_t){known ? hipMemoryTypeHost : hipMemoryTypeUnregistered};
  return known || setting("STANDIN_UNREGISTERED_TYPE", 0) ? 0 : E_INVALID_VALUE;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *attributes, const void *address) {
  ANSWER(attributes_of(attributes, address));
}

hipError_t hipMemcpyHtoDAsync(hipDeviceptr_t target, const void *source, size_t bytes,
                              hipStream_t stream) {
  ANSWER(copy_later(call, device, (Stream *)stream, target, source, bytes));
}

hipError_t hipMemcpyDtoHAsync(void *target, hipDeviceptr_t source, size_t bytes,
                              hipStream_t stream) {
  ANSWER(download_later(call, device, (Stream *)stream, target, source, bytes));
}

hipError_t hipMalloc(void **result, size_t bytes) {
  ANSWER(device_allocate(call, device, result, bytes));
}

hipError_t hipFree(void *address) { ANSWER(device_free(call, device, address)); }
hipError_t hipStreamDestroy(hipStream_t stream) { ANSWER(0); }

typedef struct {
  hipHostFn_t function;
  void *argument;
  volatile unsigned returned;
} HostCall;

static void *run_host_call(void *pointer) {
  HostCall *host_call = pointer;
  host_call->function(host_call->argument);
  host_call->returned = 1;
  return NULL;
}

// The function starts at once, on a thread of its own. The stream waits until it has returned.
static int launch(const char *call, Stream *stream, hipHostFn_t function, void *argument) {
  HostCall *host_call = malloc(sizeof(HostCall));
  *host_call = (HostCall){function, argument, 0};
  TRY(hold(call, device, stream, &host_call->returned));
  pthread_t thread;
  if (pthread_create(&thread, NULL, run_host_call, host_call)) abort();
  return pthread_detach(thread);
}

hipError_t hipLaunchHostFunc(hipStream_t stream, hipHostFn_t function, void *argument) {
  ANSWER(launch(call, (Stream *)stream, function, argument));
}

hipError_t hipStreamCreateWithFlags(hipStream_t *stream, unsigned flags) {
  ANSWER((*stream = (hipStream_t)new_stream(device, !(flags & hipStreamNonBlocking)), 0));
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  ANSWER(begin_capture(call, (Stream *)stream, mode));
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
  ANSWER((*graph = NULL, end_capture((Stream *)stream)));
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
  ANSWER(capture_status(device, (Stream *)stream, (int *)status));
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *mode) {
  ANSWER((*mode = exchange_mode(*mode), 0));
}

hipError_t hipEventCreateWithFlags(hipEvent_t *event, unsigned flags) {
  ANSWER(flags == hipEventDisableTiming
             ? (*event = (hipEvent_t)new_event(device), 0)
             : violation(call, "a timed event is a slow fence", E_INVALID_VALUE));
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  ANSWER(record(call, device, (Event *)event, (Stream *)stream));
}

hipError_t hipEventQuery(hipEvent_t event) { ANSWER(query(call, (Event *)event)); }
hipError_t hipEventSynchronize(hipEvent_t event) { ANSWER(wait_for(call, (Event *)event)); }
