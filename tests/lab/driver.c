/* A stand-in for NVIDIA's libcuda. NAME, MAJOR, MINOR, CARDS and CUDA are set when it is compiled.
 * It honours CUDA_VISIBLE_DEVICES. STAND_IN_FAULT="CALL STATUS" makes one call fail; the statuses
 * "wrong", "crash" and "hang" do just that. It cannot run PTX: it imitates the device query's kernel. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define FAULT do { int status = fault(__func__); if (status) return status; } while (0)

static int visible[8], count;

static const char *planned(const char *call) {
    const char *plan = getenv("STAND_IN_FAULT");
    size_t length = strlen(call);
    return plan && !strncmp(plan, call, length) && plan[length] == ' ' ? plan + length + 1 : "";
}

static int fault(const char *call) {
    if (!strcmp(planned(call), "crash")) raise(SIGSEGV);
    if (!strcmp(planned(call), "hang")) sleep(60);
    return atoi(planned(call));
}

/* Card N has the UUID GPU-aNaNaNaN-... */
int cuInit(unsigned flags) {
    FAULT;
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    for (count = 0; !list && count < CARDS; count++) visible[count] = count;
    for (char *item = list ? strtok(strdup(list), ",") : NULL; item; item = strtok(NULL, ",")) {
        int card = (strncmp(item, "GPU-a", 5) ? item[0] : item[5]) - '0';
        if (card < 0 || card >= CARDS) break;
        visible[count++] = card;
    }
    return count ? 0 : 100;
}

int cuDriverGetVersion(int *version) { *version = CUDA; return 0; }
int cuDeviceGetCount(int *result) { *result = count; return 0; }
int cuDeviceGet(int *device, int index) { *device = visible[index]; return 0; }
int cuDeviceGetName(char *text, int size, int device) { snprintf(text, size, "%s", NAME); return 0; }
int cuDeviceGetPCIBusId(char *text, int size, int device) { snprintf(text, size, "0000:%02d:00.0", device + 7); return 0; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 0xa0 + device, 16); return 0; }
int cuDeviceTotalMem_v2(size_t *size, int device) { *size = (size_t) 40960 << 20; return 0; }

int cuDeviceGetUuid_v2(char *uuid, int device) {
    memset(uuid, (getenv("STAND_IN_MIG") ? 0xb0 : 0xa0) + device, 16);
    return 0;
}

int cuDeviceGetAttribute(int *value, int key, int device) {
    *value = key == 75 ? MAJOR : key == 76 ? MINOR : key == 16 ? 108 : 0;
    return 0;
}

int cuCtxCreate_v2(void **context, unsigned flags, int device) { FAULT; *context = visible; return 0; }
int cuCtxDestroy_v2(void *context) { return 0; }
int cuCtxSynchronize(void) { return 0; }
int cuModuleLoadData(char **module, const char *ptx) { FAULT; *module = strdup(ptx); return 0; }
int cuModuleGetFunction(char **kernel, char *module, const char *name) { return (*kernel = strstr(module, name)) ? 0 : 500; }
int cuMemAlloc_v2(void **memory, size_t size) { *memory = malloc(size); return 0; }
int cuMemcpyHtoD_v2(void *target, void *source, size_t size) { memcpy(target, source, size); return 0; }
int cuMemcpyDtoH_v2(void *target, void *source, size_t size) { memcpy(target, source, size); return 0; }

int cuLaunchKernel(void *kernel, unsigned gx, unsigned gy, unsigned gz, unsigned threads, unsigned by, unsigned bz,
                   unsigned shared, void *stream, void **arguments, void **extra) {
    FAULT;
    for (unsigned thread = 0; thread < threads && strcmp(planned(__func__), "wrong"); thread++)
        (*(uint32_t **) arguments[0])[thread] = thread * thread + *(uint32_t *) arguments[1];
    return 0;
}
