"""The shell in which a reader types the commands of one page."""

import asyncio
import itertools
import re
import shutil
import time

from a5_operator.sandbox.processes import Child
from tests.manual import controllers, pages

_SECONDS = 60
_PAUSE_SECONDS = 0.2
_ONLY_READS = re.compile(
    r"kubectl (-n \S+ )?(get|describe|logs|events)\b"
    r"|a5ctl (plan|queue|topology|usage|diagnose|doctor(?! --bundle)|npu list|ranktable get|network record)\b"
)
# Each command has a bash of its own, which takes over the last one's directory and variables.
_SCRIPT = """\
set -ao pipefail
source "$STATE"
trap '{{ declare -px; printf "cd %q\\n" "$PWD"; }} > "$STATE"' EXIT
{}
"""
_SET_UP = """\
set -e
running() {
  until [ "$(kubectl get ranktable "$1" -o jsonpath={.status.phase})" = Ready ] &&
    [ -z "$(kubectl get pods -o name --field-selector spec.nodeName!=,status.phase=Pending)" ]
  do sleep 0.2; done
}
simulate() {
  file="${KUBECONFIG%/*}/nodes/$1/etc/a5-operator/simulated.json"
  merge='import json, sys; print(json.dumps(json.load(sys.stdin) | json.loads(sys.argv[1])))'
  python -c "$merge" "$2" <"$file" >"$file~"
  mv "$file~" "$file"
}
"""


class Terminal:
    def __init__(self, sandbox, env, directory):
        self._sandbox = sandbox
        self._directory = directory
        self._env = env | {"STATE": str(directory / ".state")}
        self._numbers = itertools.count()
        (directory / ".state").touch()
        for name in ("charts", "deploy"):
            shutil.copytree(pages.ROOT / name, directory / name)

    async def follow(self, block):
        if block.marked("not run"):
            return
        for script in block.marked("given"):
            status, output = await self._run(_SET_UP + script)
            assert status == 0, f"line {block.line}: the set-up has failed:\n{output}"
        for name in block.marked("file"):
            (self._directory / name).write_text(block.text)
        for command in block.commands():
            await self._type(command, block.line)

    async def _type(self, command, line):
        """Repeats a command that only reads until it shows what the page does, as a reader who is early would."""
        deadline = time.monotonic() + (_SECONDS if _ONLY_READS.match(command.text) else 0)
        while True:
            await controllers.reconcile(self._sandbox.client)
            status, output = await self._run(command.text)
            missing = pages.first_missing(command.shown, output)
            if (status, missing) == (command.status, None) or time.monotonic() > deadline:
                break
            await asyncio.sleep(_PAUSE_SECONDS)
        print(f"$ {command.text}\n{output}", end="")
        assert "Traceback (most recent call last)" not in output or "Traceback" in "".join(command.shown)
        assert status == command.status, f"line {line}: `{command.text}` exits with {status}"
        assert missing is None, f"line {line}: `{command.text}` does not print `{missing}`"

    async def _run(self, text):
        log = self._directory / f".output-{next(self._numbers)}"
        child = Child(["bash", "-c", _SCRIPT.format(text)], log, self._env)
        try:
            return await asyncio.wait_for(child.wait(), 2 * _SECONDS), log.read_text()
        except TimeoutError:
            raise AssertionError(f"`{text}` does not end:\n{child.tail()}") from None
        finally:
            await child.stop()
