/* A stand-in for libnvidia-ml.so.1, with the real library's symbols and struct layouts.
 *
 * Its GPUs are the subfolders 0, 1, ... of $NVML_STANDIN_STATE, with one file per figure, read at
 * every call. A query whose file is absent answers NotSupported. -DOLD_DRIVER leaves out the
 * newer symbols.
 */
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
  SUCCESS = 0, UNINITIALIZED = 1, NOT_SUPPORTED = 3, NOT_FOUND = 6, INSUFFICIENT_SIZE = 7,
  DRIVER_NOT_LOADED = 9, VERSION_MISMATCH = 25,
};

typedef unsigned long long u64;
typedef uintptr_t Device; /* the index plus one, since no handle is null */
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { unsigned gpu, memory; } Utilization;
typedef struct { unsigned pid; u64 used; unsigned gpu_instance, compute_instance; } Process;

static const u64 TOTAL_BYTES = 80ULL << 30;
static int users;

static FILE *open_state(Device device, const char *name) {
  char path[4096];
  const char *root = getenv("NVML_STANDIN_STATE");
  if (!root) return NULL;
  if (device) snprintf(path, sizeof path, "%s/%d/%s", root, (int)device - 1, name);
  else snprintf(path, sizeof path, "%s/%s", root, name);
  return fopen(path, "r");
}

static int scan(Device device, const char *name, const char *format, ...) {
  FILE *file = open_state(device, name);
  if (!file) return NOT_SUPPORTED;
  va_list results;
  va_start(results, format);
  int count = vfscanf(file, format, results);
  va_end(results);
  fclose(file);
  return count == 1 ? SUCCESS : NOT_SUPPORTED;
}

/* What every query of this device fails with, if anything. */
static int failure(Device device) {
  int code = SUCCESS;
  scan(device, "error_code", "%d", &code);
  return users ? code : UNINITIALIZED;
}

static int query(Device device, const char *name, const char *format, void *result) {
  int code = failure(device);
  return code ? code : scan(device, name, format, result);
}

int nvmlInitWithFlags(unsigned flags) {
  char version[80];
  if (scan(0, "driver", "%79s", version)) return DRIVER_NOT_LOADED;
  users++;
  return SUCCESS;
}

int nvmlShutdown(void) {
  if (!users) return UNINITIALIZED;
  users--;
  return SUCCESS;
}

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
  return query(0, "driver", "%79s", version);
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  char uuid[96];
  for (*count = 0; !scan(*count + 1, "uuid", "%95s", uuid);) ++*count;
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, Device *device) {
  *device = index + 1;
  return SUCCESS;
}

int nvmlDeviceGetUUID(Device device, char *uuid, unsigned length) {
  return query(device, "uuid", "%95s", uuid);
}

int nvmlDeviceGetHandleByUUID(const char *wanted, Device *device) {
  char uuid[96];
  if (!users) return UNINITIALIZED;
  for (*device = 1; !scan(*device, "uuid", "%95s", uuid); ++*device)
    if (!strcmp(uuid, wanted)) return SUCCESS;
  return NOT_FOUND;
}

int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device instance, Device *card) {
  char uuid[96];
  int code = query(instance, "mig_parent", "%95s", uuid);
  return code ? code : nvmlDeviceGetHandleByUUID(uuid, card);
}

int nvmlDeviceGetMemoryInfo(Device device, Memory *memory) {
  u64 reserved = 0;
  int code = query(device, "used_bytes", "%llu", &memory->used);
  scan(device, "reserved_bytes", "%llu", &reserved);
  memory->used += reserved;
  memory->total = TOTAL_BYTES;
  memory->free = TOTAL_BYTES - memory->used;
  return code;
}

int nvmlDeviceGetUtilizationRates(Device device, Utilization *rates) {
  return query(device, "utilisation_percent", "%u", &rates->gpu);
}

int nvmlDeviceGetPowerUsage(Device device, unsigned *milliwatts) {
  return query(device, "power_milliwatts", "%u", milliwatts);
}

int nvmlDeviceGetTotalEnergyConsumption(Device device, u64 *millijoules) {
  return query(device, "energy_millijoules", "%llu", millijoules);
}

static int list_processes(Device device, unsigned *count, Process *processes) {
  int code = failure(device);
  if (code) return code;
  FILE *file = open_state(device, "processes");
  if (!file) return NOT_SUPPORTED;
  unsigned room = *count;
  Process process = {0};
  for (*count = 0; fscanf(file, "%u %llu", &process.pid, &process.used) == 2; ++*count)
    if (*count < room) processes[*count] = process;
  fclose(file);
  return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

#ifdef OLD_DRIVER

int nvmlDeviceGetComputeRunningProcesses_v2(Device device, unsigned *count, Process *processes) {
  return list_processes(device, count, processes);
}

int nvmlDeviceGetCurrentClocksThrottleReasons(Device device, u64 *reasons) {
  return query(device, "clock_reasons", "%llu", reasons);
}

#else

int nvmlDeviceGetComputeRunningProcesses_v3(Device device, unsigned *count, Process *processes) {
  return list_processes(device, count, processes);
}

int nvmlDeviceGetCurrentClocksEventReasons(Device device, u64 *reasons) {
  return query(device, "clock_reasons", "%llu", reasons);
}

int nvmlDeviceGetMemoryInfo_v2(Device device, MemoryV2 *memory) {
  if (memory->version != (sizeof(MemoryV2) | 2 << 24)) return VERSION_MISMATCH;
  int code = query(device, "used_bytes", "%llu", &memory->used);
  scan(device, "reserved_bytes", "%llu", &memory->reserved);
  memory->total = TOTAL_BYTES;
  memory->free = TOTAL_BYTES - memory->used - memory->reserved;
  return code;
}

#endif
