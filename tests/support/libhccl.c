/* A stand-in for CANN's libhccl.so, with the real signatures. Ranks meet and add in a mapped file in
   FAKE_CANN_SHARED that is named after their table or root info, so any number of gangs can share the directory. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/futex.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "fake_cann.h"

enum { ROOT_BYTES = 4108, MAX_LAYERS = 8, MAX_RANKS = 256, MAX_COMMS = 16, CHUNK = 8192 };
enum { INT32 = 2, FP16 = 3, CLOS = 0, CUSTOM = 5, ROCE = 1, UB_CTP = 4 };
static const double MESH_BYTES_PER_SECOND = 50e9, SUPER_POD_BYTES_PER_SECOND = 40e9, CLUSTER_BYTES_PER_SECOND = 20e9;

/* A rank's node, and its instance on each layer or 0, as hashes. */
struct place { uint64_t node, instances[MAX_LAYERS]; };
/* A rank writes its two parts in turn, so that a slower rank can still read the earlier one. */
struct seat { struct place place; struct faults faults; struct { uint64_t total; uint32_t values[CHUNK]; } parts[2]; };
struct meeting { atomic_uint arrivals; uint64_t nonce; struct seat seats[]; };
struct comm { uint32_t rank, size, barriers, queued; int open; long calls; uint64_t id, key, seed; struct meeting *meeting; };

static struct comm comms[MAX_COMMS], *const world = comms;
static uint32_t comm_count = 1;
static struct { uint32_t layer_count, layers[MAX_LAYERS], sizes[MAX_LAYERS]; int kinds[MAX_LAYERS]; struct place place; } own;

static const char *path_of(const char *kind, uint64_t key) {
    static char path[4096];
    snprintf(path, sizeof path, "%s/%s-%lx", getenv("FAKE_CANN_SHARED"), kind, key);
    return path;
}

static int barrier(struct comm *comm, double deadline) {
    atomic_uint *arrivals = &comm->meeting->arrivals;
    uint32_t wanted = ++comm->barriers * comm->size, seen = ++*arrivals;
    if (seen == wanted) syscall(SYS_futex, arrivals, FUTEX_WAKE, INT32_MAX);
    for (; seen < wanted; seen = *arrivals) {
        if (fake_now() > deadline) return 0;
        syscall(SYS_futex, arrivals, FUTEX_WAIT, seen, &(struct timespec){0, 100000000});
    }
    return 1;
}

/* Rank 0 makes the file and locks it. A file without a lock was left by an earlier gang that had the same table. */
static int open_meeting(struct comm *comm, size_t size, double deadline) {
    if (comm->rank == 0) {
        char *draft = strdup(path_of("draft", comm->key));
        int file = open(draft, O_RDWR | O_CREAT | O_TRUNC, 0666);
        if (flock(file, LOCK_EX) || ftruncate(file, size) || rename(draft, path_of("meeting", comm->key))) abort();
        free(draft);
        return file;
    }
    for (; fake_now() < deadline; usleep(10000)) {
        int file = open(path_of("meeting", comm->key), O_RDWR);
        if (file < 0) continue;
        if (flock(file, LOCK_SH | LOCK_NB)) return file;
        close(file);
    }
    return -1;
}

static int meet(struct comm *comm, double deadline) {
    size_t size = sizeof(struct meeting) + comm->size * sizeof(struct seat);
    int file = open_meeting(comm, size, deadline);
    if (file < 0) return 0;
    comm->meeting = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    comm->meeting->seats[comm->rank].place = own.place;
    comm->meeting->seats[comm->rank].faults = fake_faults;
    if (comm->rank == 0) comm->meeting->nonce = fake_now() * 1e9;
    if (!barrier(comm, deadline)) return 0;
    if (comm->rank == 0) unlink(path_of("meeting", comm->key));
    return 1;
}

/* All ranks must come, with the same bytes. */
static int join(const char *bytes, size_t size, void **comm) {
    if (fake_device < 0 || fake_comms || world->rank >= world->size || world->size > MAX_RANKS) return HCCL_PARA;
    if (world->rank != fake_setting("A5_FIRST_RANK", world->rank - fake_device) + fake_device) return HCCL_PARA;
    world->key = world->seed = fake_hash(world->size, bytes, size);
    if (!own.place.node) own.place.node = 1 + world->rank - fake_device;
    if (!meet(world, fake_now() + 140)) return HCCL_TIMEOUT;
    fake_comms = world->open = 1;
    *comm = world;
    return 0;
}

/* Enough JSON for tables whose keys come in the usual order: what follows the next `key`, or null. */
static const char *after(const char *text, const char *key) {
    const char *found = strstr(text, key);
    return found ? found + strlen(key) + strspn(found + strlen(key), ": \n") : NULL;
}

static void read_levels(const char *table, const char *entry) {
    const char *end = after(entry, "\"rank_id\""), *level = entry;
    while ((level = after(level, "\"net_layer\"")) && (!end || level < end) && own.layer_count < MAX_LAYERS) {
        uint32_t i = own.layer_count++;
        const char *instance = after(level, "\"net_instance_id\"");
        size_t length = strcspn(instance + 1, "\"") + 2;
        own.layers[i] = atoi(level);
        own.place.instances[own.layers[i] % MAX_LAYERS] = fake_hash(1, instance, length);
        own.kinds[i] = strncmp(after(level, "\"net_type\""), "\"CLOS\"", 6) ? CUSTOM : CLOS;
        for (const char *other = table; (other = after(other, "\"net_layer\""));)
            own.sizes[i] += atoi(other) == atoi(level) && !strncmp(after(other, "\"net_instance_id\""), instance, length);
    }
}

static void read_node(const char *entry) {
    const char *server = after(entry, "\"server_id\""), *npu = after(entry, "\"device_id\"");
    if (!server) return;
    char *node = strndup(server + 1, strcspn(server + 1, "\""));
    own.place.node = fake_hash(1, node, strlen(node));
    fake_load_faults(node, npu ? atoi(npu) : fake_device);
    free(node);
}

int HcclCommInitClusterInfo(const char *path, uint32_t rank, void **comm) {
    ENTER;
    char *table = NULL;
    size_t capacity;
    FILE *file = fopen(path, "r");
    if (!file || getdelim(&table, &capacity, 0, file) < 0) return HCCL_OPEN_FILE;
    fclose(file);
    world->rank = rank;
    for (const char *entry = table; (entry = after(entry, "\"rank_id\"")); world->size++) {
        if ((uint32_t)atoi(entry) != rank) continue;
        read_levels(table, entry);
        read_node(entry);
    }
    return own.layer_count ? join(table, strlen(table), comm) : HCCL_PARA;
}

int HcclGetRootInfo(void *root) {
    ENTER;
    if (fake_device < 0) return HCCL_PARA;
    srand(getpid());
    for (int i = 0; i < ROOT_BYTES; i++) ((char *)root)[i] = i % 7 ? rand() : 0;
    return close(creat(path_of("root", fake_hash(0, root, ROOT_BYTES)), 0666));
}

int HcclCommInitRootInfo(uint32_t size, const void *root, uint32_t rank, void **comm) {
    ENTER;
    if (access(path_of("root", fake_hash(0, root, ROOT_BYTES)), F_OK)) return HCCL_PARA;
    *world = (struct comm){.rank = rank, .size = size};
    own.place.instances[0] = own.layer_count = 1; /* HCCL finds the topology itself. Here it is one layer. */
    return join(root, ROOT_BYTES, comm);
}

#define WRONG fake_faulty("FAKE_CANN_WRONG", __func__)
#define ENTER_WITH(comm) ENTER; if (comm < comms || comm >= comms + comm_count || !comm->open) return HCCL_PARA

int HcclGetRankSize(struct comm *comm, uint32_t *size) { ENTER_WITH(comm); *size = comm->size + WRONG; return 0; }
int HcclGetRankId(struct comm *comm, uint32_t *rank) { ENTER_WITH(comm); *rank = comm->rank + WRONG; return 0; }

static int linked(uint32_t layer, uint32_t rank, uint32_t peer) {
    const struct place *ours = &world->meeting->seats[rank].place, *theirs = &world->meeting->seats[peer].place;
    long mesh = fake_setting("FAKE_CANN_MESH", MAX_RANKS);
    if (!ours->instances[layer] || ours->instances[layer] != theirs->instances[layer]) return 0;
    return layer || rank / mesh == peer / mesh;
}

typedef struct {
    size_t size;
    uint32_t magic_word, version;
    uint64_t reserved;
    uint32_t buffer_size, deterministic;
    char name[128], udi[128];
    uint32_t op_expansion_mode, rdma_traffic_class, rdma_service_level, world_rank_id;
    uint64_t job_id;
    uint8_t graph_zero_copy;
    int32_t exec_timeout;
    char algorithm[1600], retry_enable[50], retry_parameters[128], buffer_name[128];
    uint32_t qos;
    uint64_t symmetric_window_gib;
    uint32_t channel_sq_depth;
} HcclCommConfig;

static int is_default(const HcclCommConfig *config) {
    uint32_t not_set = config->buffer_size & config->deterministic & config->rdma_traffic_class & config->qos &
                       config->rdma_service_level & config->exec_timeout & config->channel_sq_depth;
    return config->size == sizeof *config && config->magic_word == 0xF0F0F0F0 && config->version == 11 &&
           not_set == UINT32_MAX && !config->name[0] && !config->algorithm[0] && config->symmetric_window_gib == 16;
}

/* Like the real one, it exchanges nothing. The members meet in their first collective, and hang if they disagree. */
int HcclCreateSubCommConfig(struct comm **parent, uint32_t size, uint32_t *ranks, uint64_t id, uint32_t rank,
                            HcclCommConfig *config, void **comm) {
    ENTER;
    if (!ranks && id == UINT32_MAX) return 0;
    if (!ranks || id == UINT32_MAX || rank >= size || comm_count == MAX_COMMS) return HCCL_PARA;
    if (!config || !parent) return HCCL_PTR;
    if (*parent != world || !world->open) return HCCL_INTERNAL;
    if (!is_default(config)) return HCCL_PARA;
    if (ranks[rank] != world->rank) return HCCL_NOT_FOUND;
    for (uint32_t i = 0; i < size; i++)
        if (ranks[i] >= world->size || (i && ranks[i] <= ranks[i - 1])) return HCCL_PARA;
    for (uint32_t i = 1; i < comm_count; i++)
        if (comms[i].open && comms[i].id == id) return HCCL_PARA;
    int layers = 0;
    for (uint32_t layer = 0; layer < MAX_LAYERS; layer++) layers += linked(layer, ranks[0], ranks[size - 1]);
    if (size == 2 && !layers) return HCCL_INTERNAL; /* The real one gets as far as the first collective. */
    uint64_t seed = fake_hash(world->seed, ranks, size * sizeof *ranks), key = fake_hash(seed + id, &world->meeting->nonce, 8);
    comms[comm_count] = (struct comm){.rank = rank, .size = size, .open = 1, .id = id, .key = key, .seed = seed};
    *comm = &comms[comm_count++];
    fake_comms++;
    return 0;
}

static int leaves_the_node(const struct comm *comm) {
    for (uint32_t rank = 0; rank < comm->size; rank++)
        if (comm->meeting->seats[rank].place.node != own.place.node) return 1;
    return 0;
}

/* A collective runs at the speed of its slowest member. */
static double bus_bandwidth(const struct comm *comm) {
    int leaves = leaves_the_node(comm);
    double speed = leaves ? SUPER_POD_BYTES_PER_SECOND : MESH_BYTES_PER_SECOND * (comm->size - 1), factor = 1;
    for (const struct seat *seat = comm->meeting->seats; seat < comm->meeting->seats + comm->size; seat++) {
        double theirs = seat->faults.slow_npu * (leaves ? seat->faults.slow_link : 1);
        if (theirs < factor) factor = theirs;
        if (leaves && (!own.place.instances[1] || seat->place.instances[1] != own.place.instances[1]))
            speed = CLUSTER_BYTES_PER_SECOND;
    }
    return speed * factor;
}

/* A faulty NPU corrupts what it sends, so every member gets wrong sums. */
static void corrupt(const struct comm *comm, uint32_t *values, uint64_t count, int last) {
    if (last && (fake_faults.wrong_sums || (fake_faults.wrong_link && leaves_the_node(comm)))) values[count - 1]++;
    for (uint64_t i = 0; fake_faults.garbage && i < count; i++) values[i] += i + 1;
    if (fake_faults.zeros) memset(values, 0, count * sizeof *values);
}

static int add(struct task *task, double deadline) {
    struct comm *comm = task->subject;
    uint32_t *send = task->from, *receive = task->to, sums[CHUNK];
    uint64_t total = task->size / sizeof *send;
    comm->queued--;
    if (!comm->meeting && !meet(comm, deadline)) return ACL_STREAM_TIMEOUT;
    struct seat *seats = comm->meeting->seats;
    for (uint64_t start = 0; start < total; start += CHUNK) {
        uint64_t count = total - start < CHUNK ? total - start : CHUNK;
        int turn = comm->barriers % 2;
        seats[comm->rank].parts[turn].total = total;
        memcpy(seats[comm->rank].parts[turn].values, send + start, count * sizeof *send);
        corrupt(comm, seats[comm->rank].parts[turn].values, count, start + count == total);
        if (!barrier(comm, deadline)) return ACL_STREAM_TIMEOUT;
        memset(sums, 0, count * sizeof *sums);
        for (uint32_t rank = 0; rank < comm->size; rank++) {
            if (seats[rank].parts[turn].total != total) return ACL_BAD_ARGUMENT;
            for (uint64_t i = 0; i < count; i++) sums[i] += seats[rank].parts[turn].values[i];
        }
        if (!fake_faults.stale || comm->calls < 9) memcpy(receive + start, sums, count * sizeof *sums);
    }
    receive[total - 1] += fake_faulty("FAKE_CANN_WRONG", "HcclAllReduce");
    if (comm->size > 1) fake_spend(2.0 * task->size * (comm->size - 1) / comm->size, bus_bandwidth(comm), comm->seed, comm->calls);
    comm->calls++;
    return 0;
}

int HcclAllReduce(void *send, void *receive, uint64_t count, int type, int op, struct comm *comm, void *stream) {
    ENTER_WITH(comm);
    while (fake_faults.hang) pause();
    if (fake_faults.crash) fake_crash();
    size_t size = count * sizeof(int32_t);
    struct task task = {add, comm, fake_on_device(send, size), fake_on_device(receive, size), size};
    if (!task.from || !task.to || !count || type != INT32 || op || fake_enqueue(stream, task)) return HCCL_PARA;
    comm->queued++;
    return 0;
}

int HcclCommDestroy(struct comm *comm) {
    ENTER_WITH(comm);
    if (comm->queued) return HCCL_AGAIN;
    comm->open = 0;
    fake_comms--;
    return comm == world && (fake_streams || fake_comms) ? HCCL_PARA : 0;
}

#ifndef WITHOUT_OPTIONAL
int HcclRankGraphGetLayers(struct comm *comm, uint32_t **layers, uint32_t *count) {
    ENTER_WITH(comm);
    *layers = own.layers;
    *count = own.layer_count - WRONG;
    return 0;
}

static int index_of(uint32_t layer) {
    for (uint32_t i = 0; i < own.layer_count; i++)
        if (own.layers[i] == layer) return i;
    return -1;
}

int HcclRankGraphGetTopoTypeByLayer(struct comm *comm, uint32_t layer, int *kind) {
    ENTER_WITH(comm);
    if (index_of(layer) < 0) return HCCL_PARA;
    *kind = own.kinds[index_of(layer)] + WRONG;
    return 0;
}

int HcclRankGraphGetRankSizeByLayer(struct comm *comm, uint32_t layer, uint32_t *size) {
    ENTER_WITH(comm);
    if (index_of(layer) < 0) return HCCL_PARA;
    *size = own.sizes[index_of(layer)] + WRONG;
    return 0;
}

typedef struct {
    uint32_t header[4];
    struct { int protocol, address_type; uint8_t address[36]; int location_type; uint8_t location[60], rest[52]; } ends[2];
    union { uint8_t raw[128]; struct { int protocol; uint8_t hops; }; };
} CommLink;

int HcclRankGraphGetLinks(struct comm *comm, uint32_t layer, uint32_t rank, uint32_t peer, CommLink **links, uint32_t *count) {
    static CommLink found[2];
    ENTER_WITH(comm);
    if (comm != world || index_of(layer) < 0 || rank == peer || rank >= world->size || peer >= world->size) return HCCL_PARA;
    const struct seat *seats = world->meeting->seats;
    int known = rank == world->rank || peer == world->rank, direct = !layer && seats[rank].place.node == seats[peer].place.node;
    /* There is a path through the switches, and on one board also a direct one. */
    memset(found, 0xFF, sizeof found);
    for (int i = 0; i < 2; i++) {
        found[i].protocol = layer == 3 ? ROCE : UB_CTP;
        found[i].hops = 2 - i;
    }
    *count = known && linked(layer, rank, peer) ? 1 + direct : 0;
    *links = *count ? found : NULL;
    return 0;
}

static struct { int has_algorithm, has_engine; } op;
#define ACCEPT(right) ENTER; return args == &op && (right) ? 0 : HCCL_PARA

int HcclKfcAllocOpArgs(void **args) { ENTER; *args = &op; return 0; }
int HcclKfcOpArgsSetSrcDataType(void *args, uint8_t type) { ACCEPT(type == FP16); }
int HcclKfcOpArgsSetDstDataType(void *args, uint8_t type) { ACCEPT(type == FP16); }
int HcclKfcOpArgsSetReduceType(void *args, uint32_t reduce) { ACCEPT(reduce <= 3); }
int HcclKfcOpArgsSetCount(void *args, uint64_t count) { ACCEPT(count <= 0x7FFFFFFFF); }
int HcclKfcOpArgsSetAlgConfig(void *args, char *text) { ACCEPT(op.has_algorithm = strlen(text) < 128); }
int HcclKfcOpArgsSetCommEngine(void *args, uint8_t engine) { ACCEPT(op.has_engine = engine == 2 || engine == 4); }
int HcclKfcFreeOpArgs(void *args) { ACCEPT(1); }

int HcclCreateOpResCtx(struct comm *comm, uint8_t type, void *args, void **context) {
    ENTER_WITH(comm);
    if (type != 2 || args != &op || !op.has_algorithm || !op.has_engine) return HCCL_PARA;
    *context = &op;
    if (fake_setting("FAKE_CANN_MC2", 0)) return 0;
    puts("[ERROR] HCCL(1,python3):2026-08-01-10:00:00.123.456 [op_base_mc2.cc:1] [1]errNo[0x0000000005000005]");
    return HCCL_NOT_SUPPORT;
}
#endif
