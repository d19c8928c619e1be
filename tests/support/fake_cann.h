/* What the stand-ins for libascendcl.so and libhccl.so share. fake_cann.py lists the variables that steer them. */
#include <stddef.h>
#include <stdint.h>

enum { ACL_BAD_ARGUMENT = 107000, ACL_NO_DEVICE = 107001, ACL_NO_TIMESTAMP = 107006, ACL_STREAM_TIMEOUT = 507046 };
enum { HCCL_PARA = 1, HCCL_PTR = 2, HCCL_INTERNAL = 4, HCCL_NOT_SUPPORT = 5, HCCL_NOT_FOUND = 6, HCCL_TIMEOUT = 9 };
enum { HCCL_OPEN_FILE = 10, HCCL_AGAIN = 20 };

/* Tasks run when the stream is synchronised, so a caller that does not wait finds no result. Each adds its modelled
   duration to the NPU's clock, from which events take their time. No measured figure depends on the host's load. */
struct task { int (*run)(struct task *, double deadline); void *subject, *from, *to; size_t size; };
int fake_enqueue(void *stream, struct task task);
void fake_spend(double bytes, double bytes_per_second, uint64_t seed, long earlier_calls);

extern int fake_device, fake_streams, fake_comms;
long fake_setting(const char *name, long otherwise);
int fake_faulty(const char *fault, const char *function);
int fake_enter(const char *function);
void *fake_on_device(const void *pointer, size_t bytes);
uint64_t fake_hash(uint64_t seed, const void *bytes, size_t size);
double fake_now(void);

/* The faults of fake_cann.set_faults for this NPU. A factor is 1 on sound hardware, and the others are 0. */
extern struct faults {
    double slow_memory, slow_npu, slow_link;
    double wrong_memory, wrong_sums, wrong_link, garbage, zeros, stale, crash, hang;
} fake_faults;
void fake_load_faults(const char *node, int npu);
void fake_crash(void);

#define ENTER do { int code = fake_enter(__func__); if (code) return code; } while (0)
