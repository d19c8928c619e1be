"""Finds the cluster and the credentials, in kubectl's order."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import yaml
from kubernetes.aio import config
from kubernetes.aio.client import Configuration
from kubernetes.aio.config import incluster_config

from a5_operator.errors import UserError

# The loader does not check the file's shape, so a wrong one raises whatever it trips on.
_WRONG_SHAPE = (TypeError, AttributeError, LookupError, RecursionError)


@dataclass(frozen=True)
class Login:
    configuration: Configuration
    namespace: str
    token_file: Path | None = None
    """In a pod. Kubelet replaces it by rename."""

    async def authorization(self) -> str | None:
        """The header's value."""
        if self.token_file is not None:
            # Each time: the library would send a token that has been replaced for up to a minute more.
            with contextlib.suppress(OSError):
                if token := self.token_file.read_text().strip():
                    self.configuration.api_key["BearerToken"] = f"Bearer {token}"
        return await self.configuration.get_api_key_with_prefix("BearerToken")


async def find(kubeconfig: Path | None = None, context: str | None = None) -> Login:
    configuration = Configuration()
    files = str(kubeconfig or os.environ.get("KUBECONFIG") or Path.home() / ".kube/config")
    try:
        if kubeconfig is None and "KUBERNETES_SERVICE_HOST" in os.environ and not _any_exists(files):
            config.load_incluster_config(configuration, try_refresh_token=False)
            return Login(configuration, "default", Path(incluster_config.SERVICE_TOKEN_FILENAME))
        if not _any_exists(files):
            raise UserError(f"there is no kubeconfig at {files}; pass --kubeconfig or set KUBECONFIG")
        loader = await config.load_kube_config(files, context, configuration, persist_config=False)
        return Login(configuration, loader.current_context["context"].get("namespace") or "default")
    except (config.ConfigException, yaml.YAMLError, OSError, ValueError, *_WRONG_SHAPE) as error:
        cause = f"it lacks the shape of one ({error})" if isinstance(error, _WRONG_SHAPE) else error
        raise UserError(f"kubeconfig {files} cannot be used: {cause}") from None


def _any_exists(files: str) -> bool:
    return any(Path(file).expanduser().is_file() for file in files.split(os.pathsep))
