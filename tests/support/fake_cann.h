/* What the stand-ins for libascendcl.so and libhccl.so share. fake_cann.py lists the variables that steer them. */
#include <stddef.h>
#include <stdint.h>

enum { ACL_BAD_ARGUMENT = 107000, ACL_NO_DEVICE = 107001, ACL_STREAM_TIMEOUT = 507046 };
enum { HCCL_PARA = 1, HCCL_NOT_SUPPORT = 5, HCCL_TIMEOUT = 9, HCCL_OPEN_FILE = 10 };

/* Work runs when the stream is synchronised, so a caller that does not wait finds no result. */
struct stream { int (*work)(int32_t milliseconds); };

extern int fake_device, fake_streams, fake_comms;
long fake_setting(const char *name, long otherwise);
int fake_faulty(const char *fault, const char *function);
int fake_enter(const char *function);
void *fake_on_device(const void *pointer, size_t bytes);

#define ENTER do { int code = fake_enter(__func__); if (code) return code; } while (0)
