"""Keeps torchft on the loopback interface, with no telemetry. Import it before torchft.

torchft has no setting for this: its manager and its checkpoint server listen on every interface, and its
servers go by the host's name. So importing this module patches those places, for the whole process.
"""

import os
import socket
from http.server import ThreadingHTTPServer
from typing import Any

os.environ.update(TORCHFT_USE_OTEL="false", GLOO_SOCKET_IFNAME="lo", COLLECTIX_INTERFACE="lo", no_proxy="*")
import torch.distributed as dist
import torchft.checkpointing.http_transport  # type: ignore[import-not-found]
import torchft.manager  # type: ignore[import-not-found]
import torchft.process_group  # type: ignore[import-not-found]
from torchft.coordination import LighthouseServer, ManagerServer  # type: ignore[import-not-found]

HOST = "127.0.0.1"


def start_lighthouse(**settings: int) -> tuple[Any, str]:
    """The server, which runs for as long as it is kept, and its URL."""
    server = LighthouseServer(bind=f"{HOST}:0", **settings)
    return server, f"http://{HOST}:{server.address().rpartition(':')[2]}"


def host_store() -> Any:
    """PyTorch's store listens on every interface, unless it is handed a socket."""
    listener = socket.create_server((HOST, 0))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def _manager_server(**settings: Any) -> Any:
    return ManagerServer(**settings | {"hostname": HOST, "bind": f"{HOST}:0"})


def _checkpoint_server(_address: object, handler: Any) -> ThreadingHTTPServer:
    return ThreadingHTTPServer((HOST, 0), handler)


def _group_store(**settings: Any) -> Any:
    return host_store() if settings["is_master"] else dist.TCPStore(**settings)


socket.gethostname = lambda: HOST
torchft.manager.ManagerServer = _manager_server
torchft.checkpointing.http_transport._IPv6HTTPServer = _checkpoint_server
torchft.process_group.TCPStore = _group_store
