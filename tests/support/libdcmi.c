/* A stand-in for the Ascend driver's libdcmi.so, with the real signatures and struct layouts.
 *
 * It reads its node from the file that DCMI_STAND_IN names, again on every call:
 *   board MAINBOARD EXPECTED_DEVICES CHIP_NAME
 *   superpod SIZE ID SERVER_INDEX CHASSIS TYPE
 *   device LOGICAL PHYSICAL HEALTH
 *   eid LOGICAL URMA_INDEX HEX
 *   fault LOGICAL HEX SEVERITY | mcu_fault LOGICAL HEX SEVERITY | mcu_silent LOGICAL
 *   process LOGICAL PID [MIB] | load LOGICAL PERCENT
 *   fail FUNCTION CODE | hang FUNCTION | crash FUNCTION | stuck LOGICAL
 * Beside that file, a subscriber makes FILE.subscribed and follows FILE.events (lines of LOGICAL HEX SEVERITY
 * ASSERTION), and each reset adds a line to FILE.resets. FILE.shared-PHYSICAL exists while that NPU is in share mode, so
 * removing those files is a reboot. A process stands for a container that has the NPU open.
 */
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BAD_ARGUMENT = -8001, INNER_ERROR = -8005, NOT_READY = -8012, OCCUPIED = -8020,
       NOT_SUPPORTED = -8255, MAX_DEVICES = 64, MAX_EIDS = 32 };

/* In a sibling library, as the real one's dependencies are. */
extern int ascend_hal_present(void);

struct chip_info { char type[32], name[32], version[32]; unsigned cores; char npu_name[32]; };
struct spod_info { unsigned sdid, size, id, server_index, chassis_id, type, reserved[6]; };
struct eid_info { union { uint8_t raw[16]; uint64_t halves[2]; } eid; unsigned index; };
struct hbm_info { uint64_t size; unsigned frequency; uint64_t usage; int temperature; unsigned bandwidth; };
struct utilization { unsigned cube, vector, ai_core, npu, reserved[8]; };
struct ecc_info { int enabled; unsigned single, twin, all_single, all_twin, single_pages, twin_pages; };
struct pcie_info { unsigned ids[4]; int domain; unsigned bus, device, function; uint8_t reserved[32]; };
struct fault {
    unsigned code; uint16_t device; uint8_t node_type, node_id, sub_type, sub_id, severity, assertion;
    int serial, notify_serial; uint64_t raised; char name[256], info[32]; uint8_t reserved[32];
};
struct event { int type; struct fault fault; };
struct filter { uint64_t flags; unsigned code; uint8_t severity, node_type, reserved[32]; };
struct process { int pid; uint64_t memory; };

_Static_assert(sizeof(struct event) == 360 && offsetof(struct event, fault.name) == 40, "event");
_Static_assert(sizeof(struct filter) == 48, "filter");
_Static_assert(sizeof(struct process) == 16, "process");
_Static_assert(sizeof(struct chip_info) == 132, "chip_info");
_Static_assert(sizeof(struct spod_info) == 48, "spod_info");
_Static_assert(sizeof(struct eid_info) == 24, "eid_info");
_Static_assert(sizeof(struct hbm_info) == 32, "hbm_info");
_Static_assert(sizeof(struct utilization) == 48, "utilization");
_Static_assert(sizeof(struct ecc_info) == 28, "ecc_info");
_Static_assert(sizeof(struct pcie_info) == 64, "pcie_info");

static struct node {
    unsigned mainboard, expected, in_super_pod;
    char chip[32], variant[32];
    struct spod_info super_pod;
    struct device {
        unsigned present, physical, health, urma_count, eid_count[MAX_EIDS];
        unsigned load, stuck, fault_count, codes[8], severities[8], process_count, pids[64], mib[64];
        unsigned mcu_silent, mcu_health, mcu_count, mcu_codes[8];
        struct eid_info eids[8][MAX_EIDS];
    } devices[MAX_DEVICES];
} node;

static int initialised, listed[MAX_DEVICES];

/* Where the agent's pod finds the file on a real node. */
__attribute__((constructor)) static void default_file(void) { setenv("DCMI_STAND_IN", "/state/stand-in.txt", 0); }

static void add_eid(struct device *device, unsigned urma, const char *hex) {
    struct eid_info *info = &device->eids[urma][device->eid_count[urma]];
    for (int i = 0; i < 16; i++) info->eid.raw[i] = strtol((char[]){hex[2 * i], hex[2 * i + 1], 0}, NULL, 16);
    info->index = device->eid_count[urma]++;
    if (urma >= device->urma_count) device->urma_count = urma + 1;
}

static int load(const char *function) {
    FILE *file = fopen(getenv("DCMI_STAND_IN"), "r");
    char line[256], word[64];
    unsigned a, b, c;
    int code = 0, wanted;
    struct spod_info *pod = &node.super_pod;
    memset(&node, 0, sizeof node);
    while (fgets(line, sizeof line, file)) {
        if (sscanf(line, "eid %u %u %32s", &a, &b, word) == 3) add_eid(&node.devices[a], b, word);
        else if (sscanf(line, "device %u %u %u", &a, &b, &c) == 3)
            node.devices[a].present = 1, node.devices[a].physical = b, node.devices[a].health = c;
        else if (sscanf(line, "fault %u %x %u", &a, &b, &c) == 3) {
            struct device *device = &node.devices[a];
            device->codes[device->fault_count] = b, device->severities[device->fault_count++] = c;
        }
        else if (sscanf(line, "mcu_fault %u %x %u", &a, &b, &c) == 3) {
            struct device *device = &node.devices[a];
            device->mcu_codes[device->mcu_count++] = b;
            if (c > device->mcu_health) device->mcu_health = c;
        }
        else if (sscanf(line, "mcu_silent %u", &a) == 1) node.devices[a].mcu_silent = 1;
        else if (c = 1, sscanf(line, "process %u %u %u", &a, &b, &c) >= 2) {
            struct device *device = &node.devices[a];
            device->pids[device->process_count] = b, device->mib[device->process_count++] = c;
        }
        else if (sscanf(line, "load %u %u", &a, &b) == 2) node.devices[a].load = b;
        else if (sscanf(line, "stuck %u", &a) == 1) node.devices[a].stuck = 1;
        else if (sscanf(line, "superpod %u %u %u %u %u", &pod->size, &pod->id, &pod->server_index,
                        &pod->chassis_id, &pod->type) == 5) node.in_super_pod = 1;
        else if (sscanf(line, "fail %63s %d", word, &wanted) == 2 && !strcmp(word, function)) code = wanted;
        else if (sscanf(line, "hang %63s", word) == 1 && !strcmp(word, function)) for (;;) pause();
        else if (sscanf(line, "crash %63s", word) == 1 && !strcmp(word, function)) raise(SIGKILL);
        else sscanf(line, "board %x %u %31s %31s", &node.mainboard, &node.expected, node.chip, node.variant);
    }
    fclose(file);
    return code;
}

#define ENTER() do { int code = load(__func__); if (code) return code; if (!initialised) return NOT_READY; } while (0)
#define ENTER_DEVICE(dev) do { ENTER(); if (dev < 0 || dev >= MAX_DEVICES || !listed[dev]) return BAD_ARGUMENT; \
                               while (node.devices[dev].stuck) pause(); } while (0)

int dcmiv2_init(void) {
    int code = load(__func__);
    puts("the driver prints things");
    fflush(stdout);
    if (code || initialised) return code;
    for (int dev = 0; dev < MAX_DEVICES; dev++) listed[dev] = node.devices[dev].present;
    initialised = ascend_hal_present();
    return 0;
}

int dcmiv2_get_device_list(int *ids, int *count, int capacity) {
    ENTER();
    if (capacity < MAX_DEVICES) return BAD_ARGUMENT;
    *count = 0;
    for (int dev = 0; dev < MAX_DEVICES; dev++) if (listed[dev]) ids[(*count)++] = dev;
    return 0;
}

int dcmiv2_get_all_device_count(int *count) { ENTER(); *count = node.expected; return 0; }

/* dcmiv2_get_driver_version is left out on purpose: older drivers lack it. */
int dcmiv2_get_dcmi_version(char *text, unsigned capacity) {
    ENTER();
    if (capacity < 16) return BAD_ARGUMENT;
    strcpy(text, "26.1.0 (stand-in)");
    return 0;
}

int dcmiv2_get_chip_phy_id_by_dev_id(int dev, unsigned *id) { ENTER_DEVICE(dev); *id = node.devices[dev].physical; return 0; }

int dcmiv2_get_mainboard_id(int dev, unsigned *id) { ENTER_DEVICE(dev); *id = node.mainboard; return 0; }

int dcmiv2_get_device_health(int dev, unsigned *health) {
    ENTER_DEVICE(dev);
    if (!node.devices[dev].present) return NOT_READY;
    if (node.devices[dev].mcu_silent) return INNER_ERROR;
    /* The worse of the chip's health and its MCU's. */
    *health = node.devices[dev].health > node.devices[dev].mcu_health ? node.devices[dev].health : node.devices[dev].mcu_health;
    return 0;
}

int dcmiv2_get_device_chip_info(int dev, struct chip_info *info) {
    ENTER_DEVICE(dev);
    memset(info, 0, sizeof *info);
    memset(info->type, 'x', sizeof info->type); /* Text need not end in NUL. */
    strcpy(info->name, node.chip);
    strcpy(info->npu_name, node.variant);
    info->cores = 36;
    return 0;
}

int dcmiv2_get_device_hbm_info(int dev, struct hbm_info *info) {
    ENTER_DEVICE(dev);
    *info = (struct hbm_info){.size = 131072, .frequency = 1600, .usage = 7, .temperature = 38, .bandwidth = 9};
    return 0;
}

/* Every quantity differs from the others, so that a mix-up shows. */
int dcmiv2_get_device_multi_utilization_rate(int dev, struct utilization *rates) {
    ENTER_DEVICE(dev);
    unsigned load = node.devices[dev].load;
    *rates = (struct utilization){.ai_core = load, .vector = load / 2, .cube = load / 4, .npu = load / 8};
    return 0;
}

int dcmiv2_get_device_utilization_rate(int dev, int kind, unsigned *percent) {
    ENTER_DEVICE(dev);
    unsigned divisor = kind == 2 ? 1 : kind == 12 ? 2 : kind == 14 ? 4 : kind == 13 ? 8 : kind == 6 ? 16 : 0;
    if (!divisor) return NOT_SUPPORTED;
    *percent = node.devices[dev].load / divisor;
    return 0;
}

int dcmiv2_get_device_temperature(int dev, int *celsius) { ENTER_DEVICE(dev); *celsius = 50 + node.devices[dev].physical; return 0; }

int dcmiv2_get_device_power_info(int dev, int *tenths) { ENTER_DEVICE(dev); *tenths = 2345; return 0; }

int dcmiv2_get_device_voltage(int dev, unsigned *hundredths) { ENTER_DEVICE(dev); *hundredths = 85; return 0; }

int dcmiv2_get_device_frequency(int dev, int kind, unsigned *mhz) { ENTER_DEVICE(dev); *mhz = kind == 7 ? 1650 : 1; return 0; }

int dcmiv2_get_device_ecc_info(int dev, int kind, struct ecc_info *info) {
    ENTER_DEVICE(dev);
    if (kind != 2) return NOT_SUPPORTED;
    *info = (struct ecc_info){1, 11, 12, 13, 14, 15, 16};
    return 0;
}

int dcmiv2_get_device_info(int dev, int main, unsigned sub, void *buffer, unsigned *size) {
    ENTER_DEVICE(dev);
    if (main != 12 || sub != 1 || *size != sizeof node.super_pod) return BAD_ARGUMENT;
    if (!node.in_super_pod) return NOT_SUPPORTED;
    memcpy(buffer, &node.super_pod, *size);
    return 0;
}

int dcmiv2_get_urma_device_cnt(int dev, unsigned *count) {
    ENTER_DEVICE(dev);
    *count = node.devices[dev].urma_count;
    return *count ? 0 : NOT_SUPPORTED;
}

int dcmiv2_get_eid_list_by_urma_dev_index(int dev, unsigned index, struct eid_info *list, unsigned *count) {
    ENTER_DEVICE(dev);
    if (index >= node.devices[dev].urma_count || *count > MAX_EIDS) return BAD_ARGUMENT;
    if (*count > node.devices[dev].eid_count[index]) *count = node.devices[dev].eid_count[index];
    memcpy(list, node.devices[dev].eids[index], *count * sizeof *list);
    return 0;
}

int dcmiv2_get_affinity_cpu_info_by_dev_id(int dev, char *text, int *length) {
    ENTER_DEVICE(dev);
    if (node.mainboard >= 0x40) return NOT_SUPPORTED;
    *length = sprintf(text, node.devices[dev].physical % 8 < 4 ? "0-47" : "48-95");
    return 0;
}

int dcmiv2_get_device_pcie_info(int dev, struct pcie_info *info) {
    ENTER_DEVICE(dev);
    if (node.mainboard < 0x40) return NOT_SUPPORTED;
    *info = (struct pcie_info){.bus = 0xA0 + node.devices[dev].physical};
    return 0;
}

static struct event event_of(unsigned dev, unsigned code, unsigned severity, unsigned assertion) {
    struct event event = {.fault = {code, dev, 9, 9, 9, 9, severity, assertion, 7, 7, 1, "stand-in fault"}};
    return event;
}

static FILE *beside(const char *suffix, const char *mode) {
    char path[4096];
    snprintf(path, sizeof path, "%s.%s", getenv("DCMI_STAND_IN"), suffix);
    return fopen(path, mode);
}

int dcmiv2_get_device_current_fault_event(int dev, struct event *list, int capacity, int *count) {
    ENTER_DEVICE(dev);
    struct device *device = &node.devices[dev];
    if (capacity < 1 || capacity > 128) return BAD_ARGUMENT;
    if (!device->present) return NOT_READY;
    *count = device->fault_count;
    for (int i = 0; i < *count; i++) list[i] = event_of(dev, device->codes[i], device->severities[i], 1);
    return 0;
}

int dcmiv2_get_device_error_code_list(int dev, int *count, unsigned *codes, unsigned capacity) {
    ENTER_DEVICE(dev);
    struct device *device = &node.devices[dev];
    if (capacity != 128) return BAD_ARGUMENT;
    if (!device->present || device->mcu_silent) return INNER_ERROR;
    /* The MCU's codes follow the chip's. No other call and no event has them. */
    memcpy(codes, device->codes, device->fault_count * sizeof *codes);
    memcpy(codes + device->fault_count, device->mcu_codes, device->mcu_count * sizeof *codes);
    *count = device->fault_count + device->mcu_count;
    return 0;
}

int dcmiv2_get_device_proc_mem_info(int dev, struct process *list, int *count) {
    ENTER_DEVICE(dev);
    *count = node.devices[dev].process_count;
    for (int i = 0; i < 64; i++) list[i] = (struct process){node.devices[dev].pids[i], (uint64_t)node.devices[dev].mib[i] << 20};
    return 0;
}

static void (*subscriber)(struct event *);

static void *deliver(void *file) {
    char line[64];
    unsigned dev, code, severity, assertion;
    for (;; clearerr(file), usleep(50000))
        while (fgets(line, sizeof line, file) && sscanf(line, "%u %x %u %u", &dev, &code, &severity, &assertion) == 4) {
            static struct event event;
            event = event_of(dev, code, severity, assertion);
            subscriber(&event);
            memset(&event, 0xFF, sizeof event); /* It is the driver's again. */
        }
    return NULL;
}

int dcmiv2_subscribe_fault_event(int dev, struct filter filter, void (*callback)(struct event *)) {
    ENTER();
    pthread_t thread;
    if (dev != -1 || filter.flags || subscriber) return BAD_ARGUMENT;
    FILE *file = beside("events", "a+");
    fseek(file, 0, SEEK_END);
    subscriber = callback;
    fclose(beside("subscribed", "w"));
    return pthread_create(&thread, NULL, deliver, file);
}

static const char *share_file(int dev) {
    static char path[4096];
    snprintf(path, sizeof path, "%s.shared-%u", getenv("DCMI_STAND_IN"), node.devices[dev].physical);
    return path;
}

int dcmiv2_get_device_share_enable(int dev, unsigned *on) {
    ENTER_DEVICE(dev);
    if (!on) return BAD_ARGUMENT;
    if (!node.devices[dev].present) return NOT_READY;
    *on = !access(share_file(dev), F_OK);
    return 0;
}

int dcmiv2_set_device_share_enable(int dev, unsigned on) {
    ENTER_DEVICE(dev);
    if (on > 1) return BAD_ARGUMENT;
    if (!node.devices[dev].present) return NOT_READY;
    /* The kernel module looks for containers only if the mode would change. */
    if (on == !access(share_file(dev), F_OK)) return 0;
    if (node.devices[dev].process_count) return OCCUPIED;
    return on ? fclose(fopen(share_file(dev), "w")) : unlink(share_file(dev));
}

int dcmiv2_reset_device(int dev, int channel) {
    ENTER();
    if (dev >= 0 && dev < MAX_DEVICES && node.devices[dev].present) unlink(share_file(dev));
    FILE *file = beside("resets", "a");
    fprintf(file, "%d %d\n", dev, channel);
    return fclose(file);
}

int dcmiv2_get_device_boot_status(int dev, unsigned *status) {
    static int calls;
    ENTER_DEVICE(dev);
    *status = calls++ ? 16 : 3; /* 3 is called "finish", and is not yet ready. */
    return 0;
}
