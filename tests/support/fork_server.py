"""Runs a5ctl commands in forks of one process that has imported everything, since the imports cost a second each time.

Usage: fork_server.py SOCKET. A command is started with fork_client.py.
"""

import gc
import importlib
import json
import os
import pkgutil
import socket
import socketserver
import sys
import threading
import traceback

import pydantic

import a5_operator
from a5_operator.cli.main import main

_RARELY_NEEDED = ("__main__", "controller", "preflight", "sandbox")


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = request_queue_size = 1000


class Command(socketserver.BaseRequestHandler):
    def handle(self):
        _, streams, _, _ = socket.recv_fds(self.request, 1, 3)
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        lines = self.request.makefile()
        sys.argv[1:], env, directory = json.loads(lines.readline())
        os.environ.clear()
        os.environ.update(env)
        os.chdir(directory)
        threading.Thread(target=follow_client, args=[lines], daemon=True).start()
        self.request.sendall(bytes([run()]))


def follow_client(lines):
    """Takes the signals that the client gets, and ends when it does."""
    try:
        for line in lines:
            os.kill(os.getpid(), int(line))
    finally:
        os._exit(1)


def run():
    try:
        main()
    except SystemExit as ended:
        return ended.code or 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
        sys.stderr.flush()
    return 0


def import_modules():
    for module in pkgutil.walk_packages(a5_operator.__path__, "a5_operator."):
        if module.name.split(".")[1] not in _RARELY_NEEDED:
            importlib.import_module(module.name)


def build_models(base):
    for model in base.__subclasses__():
        model.model_rebuild(raise_errors=False)
        build_models(model)


if __name__ == "__main__":
    import_modules()
    build_models(pydantic.BaseModel)
    gc.freeze()
    Server(sys.argv[1], Command).serve_forever()
