// A stand-in libnvidia-ml.so.1 for the real nvidia-ml-py: a fixed table of processes.
// The second GPU of the stand-in driver has three; with STANDIN_NVML_DENIED, one may not be listed.
#include <nvml.h>
#include <stdlib.h>
#include <string.h>

static int users;
static char gpus[2];

nvmlReturn_t nvmlInitWithFlags(unsigned flags) { users++; return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return users-- ? NVML_SUCCESS : NVML_ERROR_UNINITIALIZED; }
int standin_users(void) { return users; }

nvmlReturn_t nvmlDeviceGetHandleByPciBusId(const char *bus_id, nvmlDevice_t *device) {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  int second = !strcmp(bus_id, "0000:A1:00.0");
  *device = (nvmlDevice_t)&gpus[second];
  return second || !strcmp(bus_id, "0000:A0:00.0") ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

static nvmlReturn_t list(nvmlDevice_t device, unsigned *count, nvmlProcessInfo_t *result,
                         const nvmlProcessInfo_t table[2]) {
  if (!users) return NVML_ERROR_UNINITIALIZED;
  unsigned room = *count;
  *count = (char *)device == &gpus[1] ? 2 : 0;
  if (room < *count) return NVML_ERROR_INSUFFICIENT_SIZE;
  if (*count) memcpy(result, table, *count * sizeof *table);
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetComputeRunningProcesses(nvmlDevice_t device, unsigned *count,
                                                  nvmlProcessInfo_t *result) {
  return list(device, count, result,
              (nvmlProcessInfo_t[]){{42, 5ULL << 30}, {7, NVML_VALUE_NOT_AVAILABLE}});
}

nvmlReturn_t nvmlDeviceGetGraphicsRunningProcesses(nvmlDevice_t device, unsigned *count,
                                                   nvmlProcessInfo_t *result) {
  if (getenv("STANDIN_NVML_DENIED")) return NVML_ERROR_NO_PERMISSION;
  return list(device, count, result, (nvmlProcessInfo_t[]){{42, 5ULL << 30}, {99, 1 << 20}});
}
