"""How fast `a5ctl diagnose` reads, and in how much memory. The argument is the size of each log in MB (1,000)."""

import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

READ = "import sys\nwith open(sys.argv[1], 'rb') as f:\n    while f.read(2**18): pass"
PLOG = "[{}] HCCL(83,python3):2026-09-14-14:05:00.010.300 [op_base.cc:{}] [83]{}\n"


def samples() -> dict[str, tuple[str, float]]:
    """Text to repeat, and its share of the size."""
    draw = random.Random(0).random
    steps = [
        f"[2026-09-14 14:05:00] iteration {step:6}/ 50000 | consumed samples: {step * 512} | elapsed time (ms): "
        f"{900 + 99 * draw():.1f} | learning rate: {draw() / 1e4:.3E} | lm loss: {draw() * 9:.6E} | "
        f"grad norm: {draw():.3f}\n"
        for step in range(8000)
    ]
    info = [
        PLOG.format("INFO", n, f"Entry-HcclAllReduce: tag[AllReduce_world], count[{n}], op[sum]") for n in range(8000)
    ]
    prefixed = "[pod/train-{}/main] 2026-09-14T14:05:00.123456789Z {}".format
    error = PLOG.format("ERROR", 7, "errNo[0x0000000005000013] the link failed, remoteRank[4]")
    return {
        "training log": ("".join(steps), 1),
        "with INFO plog lines": ("".join(map(str.__add__, steps, info)), 1),
        "kubectl prefixes": ("".join(prefixed(0, line) for line in steps), 1),
        "16 pods interleaved": ("".join(prefixed(n % 16, line) for n, line in enumerate(steps)), 1),
        "one line": ("".join(steps).replace("\n", " "), 0.1),
        "only errors": (error * 8000, 0.02),
    }


def cost(*arguments: object, last_words: str = "") -> tuple[float, float]:
    """CPU seconds and peak MB, start-up included."""
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    printed = child.stdout.read()
    _, _, usage = os.wait4(child.pid, 0)
    assert last_words in printed, f"it did not read to the end of the log: {printed}"
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e3


if __name__ == "__main__":
    size = float(sys.argv[1]) if sys.argv[1:] else 1000
    print(f"{'':22}{'MB':>6}{'MB/s':>7}{'x reading':>11}{'peak MB':>9}")
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        for name, (text, share) in samples().items():
            with log.open("w") as file:
                file.writelines([text] * max(1, round(size * share * 1e6 / len(text))))
                file.write("\nNPU function error: sync, error code is 507054\n")
            megabytes = log.stat().st_size / 1e6
            reading, _ = cost("-c", READ, log)
            seconds, peak = cost("-m", "a5_operator", "diagnose", log, last_words="ACL:507054")
            print(
                f"{name:22}{megabytes:6.0f}{megabytes / seconds:7.0f}{seconds / reading:11.1f}{peak:9.0f}", flush=True
            )
