/* A stand-in for libnvidia-ml.so.1, with NVML's calling conventions and struct layouts.
 *
 * Its state is the file that FAKE_NVML names: lines of "gpu key value", where gpu -1 is every GPU
 * and the last line wins. The file is read again whenever it is replaced. A getter whose key is
 * missing answers "not supported". With -DOLD_DRIVER the newer entry points are left out. */
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID = 2, UNSUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, BAD_VERSION = 25 };
typedef unsigned long long u64;
/* A handle is the GPU's index plus one, and for a MIG device also 256 times its slot plus one. */
typedef uintptr_t handle;
#define GPU(h) ((int)((h) % 256) - 1)
#define SLOT(h) ((int)((h) / 256) - 1)
#define MIB (1ULL << 20)

static struct { int gpu; char key[40]; double value; } entries[1024];
static int entry_count;

static void reload(void) {
    static struct stat loaded;
    struct stat now;
    if (stat(getenv("FAKE_NVML"), &now)) return;
    if (now.st_ino == loaded.st_ino && !memcmp(&now.st_mtim, &loaded.st_mtim, sizeof now.st_mtim)) return;
    loaded = now;
    FILE *file = fopen(getenv("FAKE_NVML"), "r");
    for (entry_count = 0; entry_count < 1024; entry_count++) {
        int n = entry_count;
        if (fscanf(file, "%d %39s %lf", &entries[n].gpu, entries[n].key, &entries[n].value) != 3) break;
    }
    fclose(file);
}

static int find(int gpu, const char *key, double *value) {
    for (int n = entry_count - 1; n >= 0; n--)
        if ((entries[n].gpu == gpu || entries[n].gpu == -1) && !strcmp(entries[n].key, key)) {
            *value = entries[n].value;
            return *value == *value;
        }
    return 0;
}

static double value_or(int gpu, const char *key, double otherwise) {
    double value;
    return find(gpu, key, &value) ? value : otherwise;
}

static double numbered(int gpu, const char *key, int number, double otherwise) {
    char full[40];
    snprintf(full, sizeof full, "%s%d", key, number);
    return value_or(gpu, full, otherwise);
}

static int trouble(handle h) {
    reload();
    while (value_or(GPU(h), "hang", 0)) pause();
    if (value_or(GPU(h), "crash", 0)) _exit(139);
    return (int)value_or(GPU(h), "error", OK);
}

#define CHECK(h) do { int failure = trouble(h); if (failure) return failure; } while (0)
#define FETCH(h, key, out) do { double v; if (!find(GPU(h), key, &v)) return UNSUPPORTED; out = v; } while (0)
#define GETTER(name, type, key) int name(handle h, type *out) { CHECK(h); FETCH(h, key, *out); return OK; }

int nvmlInitWithFlags(unsigned flags) {
    reload();
    while (value_or(-1, "init_hang", 0)) pause();
    return (int)value_or(-1, "init_error", OK);
}
int nvmlSystemGetDriverVersion(char *out, unsigned size) { snprintf(out, size, "580.105.08"); return OK; }
int nvmlDeviceGetCount_v2(unsigned *out) { *out = value_or(-1, "count", 0); return OK; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, handle *out) { *out = index + 1; return trouble(*out); }
const char *nvmlErrorString(int error) { return "stand-in error"; }

int nvmlDeviceGetUUID(handle h, char *out, unsigned size) {
    CHECK(h);
    const char *kind = SLOT(h) < 0 ? "GPU" : "MIG";
    snprintf(out, size, "%s-00000000-0000-0000-%04d-%012d", kind, SLOT(h) + 1, (int)value_or(GPU(h), "card", GPU(h)));
    return OK;
}
int nvmlDeviceGetName(handle h, char *out, unsigned size) {
    int slices = numbered(GPU(h), "mig_slices", SLOT(h), 0);
    snprintf(out, size, slices ? "NVIDIA H100 80GB HBM3 MIG %dg.%dgb" : "NVIDIA H100 80GB HBM3", slices, 10 * slices);
    return OK;
}
int nvmlDeviceGetSerial(handle h, char *out, unsigned size) { snprintf(out, size, "165000000%d", GPU(h)); return OK; }
int nvmlDeviceGetVbiosVersion(handle h, char *out, unsigned size) { snprintf(out, size, "96.00.99.00.01"); return OK; }

struct pci { char legacy[16]; unsigned numbers[5]; char bus_id[32]; };
int nvmlDeviceGetPciInfo_v3(handle h, struct pci *out) {
    snprintf(out->bus_id, sizeof out->bus_id, "00000000:%02X:00.0", 0x1A + GPU(h));
    return OK;
}

GETTER(nvmlDeviceGetMinorNumber, unsigned, "minor")
GETTER(nvmlDeviceGetPowerUsage, unsigned, "power_mw")
GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned, "limit_mw")
GETTER(nvmlDeviceGetTotalEnergyConsumption, u64, "energy_mj")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned, "width")
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned, "max_width")
GETTER(nvmlDeviceGetCurrPcieLinkGeneration, unsigned, "generation")
GETTER(nvmlDeviceGetPcieReplayCounter, unsigned, "replays")
GETTER(nvmlDeviceGetRetiredPagesPendingStatus, unsigned, "retirement_pending")

int nvmlDeviceGetClockInfo(handle h, unsigned clock, unsigned *out) { FETCH(h, clock == 2 ? "memory_mhz" : "sm_mhz", *out); return OK; }
int nvmlDeviceGetMaxClockInfo(handle h, unsigned clock, unsigned *out) { FETCH(h, "max_sm_mhz", *out); return OK; }
int nvmlDeviceGetTemperatureThreshold(handle h, unsigned which, unsigned *out) { FETCH(h, "slowdown_c", *out); return OK; }
int nvmlDeviceGetPcieThroughput(handle h, unsigned counter, unsigned *out) { FETCH(h, counter ? "rx_kib_s" : "tx_kib_s", *out); return OK; }
int nvmlDeviceGetTotalEccErrors(handle h, unsigned type, unsigned counter, u64 *out) { FETCH(h, type ? "ecc_double" : "ecc_single", *out); return OK; }
int nvmlDeviceGetNvLinkState(handle h, unsigned link, unsigned *out) { *out = link >= value_or(GPU(h), "links_down", 0); return OK; }

int nvmlDeviceGetUtilizationRates(handle h, unsigned *out) {
    CHECK(h);
    if (value_or(GPU(h), "mig", 0)) return UNSUPPORTED;
    FETCH(h, "utilization", out[0]);
    out[1] = out[0] / 2;
    return OK;
}
int nvmlDeviceGetRemappedRows(handle h, unsigned *corrected, unsigned *uncorrected, unsigned *pending, unsigned *failed) {
    FETCH(h, "remap_pending", *pending);
    *corrected = *failed = 0;
    *uncorrected = *pending;
    return OK;
}

struct field { unsigned id, scope; long long timestamp, latency; unsigned type, result; u64 value; };
int nvmlDeviceGetFieldValues(handle h, int count, struct field *fields) {
    CHECK(h);
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    for (struct field *field = fields; field < fields + count; field++) {
        double value = numbered(GPU(h), "field", field->id, -1);
        field->result = value < 0 ? UNSUPPORTED : OK;
        /* NVLink's traffic fields are counters, so the state gives their rate, for all links together. */
        if (field->id == 138 || field->id == 139)
            value *= field->scope == 0xFFFFFFFF ? now.tv_sec + now.tv_nsec / 1e9 : 0;
        /* A 32-bit value leaves rubbish in the rest of the union, as a failed field does in all of it. */
        field->type = field->id == 82 ? 1 : 3;
        field->value = value < 0 ? 77 : field->type == 1 ? 0xDEAD00000000ULL + (u64)value : (u64)value;
    }
    return OK;
}

struct process { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; };
static int list_processes(handle h, const char *key, unsigned *count, struct process *out) {
    unsigned found = 0;
    while (numbered(GPU(h), key, found, 0)) found++;
    if (found > *count) { *count = found; return TOO_SMALL; }
    for (*count = 0; *count < found; ++*count)
        out[*count] = (struct process){numbered(GPU(h), key, *count, 0), 3000 * MIB,
                                       numbered(GPU(h), "instance", *count, 0xFFFFFFFF), 0xFFFFFFFF};
    return OK;
}
int nvmlDeviceGetComputeRunningProcesses_v3(handle h, unsigned *count, struct process *out) { return list_processes(h, "pid", count, out); }
int nvmlDeviceGetGraphicsRunningProcesses_v3(handle h, unsigned *count, struct process *out) { return list_processes(h, "drawing", count, out); }

struct use { unsigned pid; u64 timestamp; unsigned sm, memory, encoder, decoder; };
int nvmlDeviceGetProcessUtilization(handle h, struct use *out, unsigned *count, u64 since) {
    if (!value_or(GPU(h), "utilization", 0)) return NOT_FOUND;
    *count = 1;
    if (!out) return TOO_SMALL;
    *out = (struct use){numbered(GPU(h), "pid", 0, 0), since + 1, value_or(GPU(h), "utilization", 0)};
    return OK;
}

#ifdef OLD_DRIVER
GETTER(nvmlDeviceGetCurrentClocksThrottleReasons, u64, "reasons")
int nvmlDeviceGetTemperature(handle h, unsigned sensor, unsigned *out) { FETCH(h, "temperature", *out); return OK; }
int nvmlDeviceGetMemoryInfo(handle h, u64 *out) {
    FETCH(h, "total_mib", out[0]);
    out[0] *= MIB;
    out[2] = value_or(GPU(h), "used_mib", 0) * MIB;
    return OK;
}
#else
GETTER(nvmlDeviceGetCurrentClocksEventReasons, u64, "reasons")
int nvmlDeviceGetTemperatureV(handle h, int *out) { FETCH(h, "temperature", out[2]); return OK; }
int nvmlDeviceGetMarginTemperature(handle h, int *out) { FETCH(h, "margin", out[1]); return OK; }

struct memory { unsigned version; u64 total, reserved, free, used; };
int nvmlDeviceGetMemoryInfo_v2(handle h, struct memory *out) {
    if (out->version != 0x2000028) return BAD_VERSION;
    FETCH(h, "total_mib", out->total);
    out->total = SLOT(h) < 0 ? out->total * MIB : numbered(GPU(h), "mig_slices", SLOT(h), 0) * 10000 * MIB;
    out->used = (SLOT(h) < 0 ? value_or(GPU(h), "used_mib", 0) : 1000) * MIB;
    return OK;
}

/* The state is one byte, and the padding after it holds rubbish. */
struct fabric { unsigned char cluster[16]; unsigned status, clique; unsigned char state; };
int nvmlDeviceGetGpuFabricInfo(handle h, struct fabric *out) {
    memset(out, 0xAB, sizeof *out);
    FETCH(h, "clique", out->clique);
    out->status = value_or(GPU(h), "fabric_status", OK);
    out->state = value_or(GPU(h), "fabric_state", 0);
    return OK;
}
struct fabric_v3 { unsigned version; struct fabric first; unsigned mask; unsigned char summary; };
int nvmlDeviceGetGpuFabricInfoV(handle h, struct fabric_v3 *out) {
    unsigned version = out->version >> 24;
    if (out->version != 0x3000028 && out->version != 0x2000024) return BAD_VERSION;
    if (version > value_or(GPU(h), "fabric_version", 3)) return BAD_VERSION;
    out->mask = value_or(GPU(h), "fabric_mask", 0);
    if (version == 3) out->summary = value_or(GPU(h), "fabric_summary", 0);
    return nvmlDeviceGetGpuFabricInfo(h, &out->first);
}

int nvmlDeviceGetRepairStatus(handle h, unsigned *out) {
    if (out[0] != 0x100000C) return BAD_VERSION;
    FETCH(h, "tpc_repair", out[2]);
    return OK;
}
int nvmlDeviceGetUnrepairableMemoryFlag_v1(handle h, unsigned *out) {
    if (out[0] != 0x1000008) return BAD_VERSION;
    FETCH(h, "unrepairable", out[1]);
    return OK;
}
struct sram { unsigned version; u64 counts[11]; unsigned exceeded; };
int nvmlDeviceGetSramEccErrorStatus(handle h, struct sram *out) {
    if (out->version != (1 << 24 | sizeof *out)) return BAD_VERSION;
    FETCH(h, "sram_exceeded", out->exceeded);
    return OK;
}

int nvmlDeviceGetMigMode(handle h, unsigned *current, unsigned *pending) {
    CHECK(h);
    *current = value_or(GPU(h), "mig", 0);
    *pending = value_or(GPU(h), "mig_next", *current);
    return OK;
}
int nvmlDeviceGetMaxMigDeviceCount(handle h, unsigned *out) { *out = 7; return OK; }
int nvmlDeviceGetMigDeviceHandleByIndex(handle h, unsigned slot, handle *out) {
    *out = h + 256 * (slot + 1);
    return numbered(GPU(h), "mig_slices", slot, 0) ? OK : NOT_FOUND;
}
int nvmlDeviceGetGpuInstanceId(handle h, unsigned *out) { *out = 10 + SLOT(h); return SLOT(h) < 0 ? INVALID : OK; }
int nvmlDeviceGetAttributes_v2(handle h, unsigned *out) { out[6] = numbered(GPU(h), "mig_slices", SLOT(h), 0); return OK; }

struct sample { int gpu, instance, taken; };
struct metric { unsigned id, result; double value; char *info[3]; };
struct request { unsigned version, count; struct sample *first, *second; struct metric metrics[]; };
int nvmlGpmQueryDeviceSupport(handle h, unsigned *out) { out[1] = value_or(GPU(h), "gpm", 0); return OK; }
int nvmlGpmSampleAlloc(struct sample **out) { *out = calloc(1, sizeof **out); return OK; }
int nvmlGpmSampleFree(struct sample *sample) { free(sample); return OK; }
int nvmlGpmMigSampleGet(handle h, int instance, struct sample *out) {
    static int taken;
    CHECK(h);
    *out = (struct sample){GPU(h), instance, ++taken};
    return OK;
}
int nvmlGpmSampleGet(handle h, struct sample *out) { return nvmlGpmMigSampleGet(h, -1, out); }
int nvmlGpmMetricsGet(struct request *request) {
    struct sample *first = request->first, *second = request->second;
    if (!first->taken || first->taken >= second->taken || first->instance != second->instance) return INVALID;
    for (struct metric *metric = request->metrics; metric < request->metrics + request->count; metric++) {
        metric->value = numbered(second->gpu, "gpm", metric->id, -1);
        metric->result = metric->value < 0 ? UNSUPPORTED : OK;
        if (metric->id == value_or(second->gpu, "gpm_nan", 0)) metric->value = NAN;
        metric->value = numbered(second->gpu, "mig_activity", second->instance, metric->value);
    }
    return OK;
}
#endif
