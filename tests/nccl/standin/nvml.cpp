// NVML. It is compiled against NVIDIA's header, which checks the layouts that `check-gpus` assumes.
#include <nvml.h>

#include <cstring>

#include "standin.h"

using namespace standin;

namespace {

// A handle is the machine's number of its device, plus one so that it is never null.
int number_of(nvmlDevice_t device) { return reinterpret_cast<intptr_t>(device) - 1; }

nvmlReturn_t find(int number, nvmlDevice_t* out) {
  if (number >= installed()) return NVML_ERROR_NOT_FOUND;
  if (is_ordered("lost", number)) return NVML_ERROR_GPU_IS_LOST;
  *out = reinterpret_cast<nvmlDevice_t>(intptr_t{number} + 1);
  return NVML_SUCCESS;
}

template <class T, class Value>
nvmlReturn_t answer(T* out, Value value) {
  *out = value;
  return NVML_SUCCESS;
}

}  // namespace

extern "C" {

nvmlReturn_t nvmlDeviceGetCount_v2(unsigned* out) { return answer(out, installed()); }
nvmlReturn_t nvmlDeviceGetHandleByIndex_v2(unsigned number, nvmlDevice_t* out) {
  return find(number, out);
}
// The last byte of a UUID is the device's number.
nvmlReturn_t nvmlDeviceGetHandleByUUID(const char* uuid, nvmlDevice_t* out) {
  return find(strtol(uuid + strlen(uuid) - 2, nullptr, 16), out);
}
nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t, nvmlComputeMode_t* out) {
  return answer(out, NVML_COMPUTEMODE_DEFAULT);
}
nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t* fields) {
  for (nvmlFieldValue_t* field = fields; field < fields + count; field++) {
    bool is_known = field->fieldId == NVML_FI_DEV_GET_GPU_RECOVERY_ACTION;
    field->nvmlReturn = is_known ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
    field->valueType = NVML_VALUE_TYPE_UNSIGNED_INT;
    field->value.uiVal = is_ordered("reset", number_of(device)) ? NVML_GPU_RECOVERY_ACTION_GPU_RESET
                                                                : NVML_GPU_RECOVERY_ACTION_NONE;
  }
  return NVML_SUCCESS;
}
const char* nvmlErrorString(nvmlReturn_t status) {
  return status == NVML_ERROR_GPU_IS_LOST ? "GPU is lost" : "Not Supported";
}

}  // extern "C"

// These ignore their arguments, so they go by another name than the header's prototypes.
#define RETURNS(status, name) \
  extern "C" nvmlReturn_t constant_##name() asm(#name); \
  nvmlReturn_t constant_##name() { return status; }
RETURNS(NVML_SUCCESS, nvmlInit)
RETURNS(NVML_SUCCESS, nvmlInit_v2)
RETURNS(NVML_SUCCESS, nvmlShutdown)
RETURNS(NVML_SUCCESS, nvmlDeviceGetHandleByPciBusId_v2)
RETURNS(NVML_SUCCESS, nvmlDeviceGetTotalEccErrors)  // The caller's counter stays 0.
RETURNS(NVML_ERROR_NOT_SUPPORTED, nvmlDeviceGetComputeRunningProcesses)
RETURNS(NVML_ERROR_NOT_SUPPORTED, nvmlDeviceGetNvLinkRemoteDeviceType)
RETURNS(NVML_ERROR_NOT_SUPPORTED, nvmlDeviceGetNvLinkRemotePciInfo_v2)
RETURNS(NVML_ERROR_NOT_SUPPORTED, nvmlSystemGetCudaDriverVersion_v2)
