"""Loopback proxies that inject network faults between pgsluice and a server."""

import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

PRODUCE, END_TXN = 0, 26
"""Kafka API keys."""


class ProxiedConnection:
    """A pair of sockets. `drops_requests` and `drops_responses` discard that direction's bytes and its FIN."""

    def __init__(self, client: socket.socket, server: socket.socket) -> None:
        self.client, self.server = client, server
        self.port: int = server.getsockname()[1]
        """The client port that the server sees."""
        self.drops_requests = self.drops_responses = False

    def drop_traffic(self) -> None:
        self.drops_requests = self.drops_responses = True

    def close_sockets(self) -> None:
        for peer_socket in (self.client, self.server):
            with suppress(OSError):
                peer_socket.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Forwards connections to `target_port` on loopback, inside a `with` block."""

    def __init__(self, target_port: int) -> None:
        self.target_port = target_port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._connections: set[ProxiedConnection] = set()
        self.refuses_connections = False
        self.drops_new_connections = False
        """If true, new connections are accepted and all their traffic is dropped."""

    def __enter__(self) -> Self:
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset_connections()

    def list_connections(self) -> list[ProxiedConnection]:
        return list(self._connections)

    def reset_connections(self) -> None:
        for connection in self.list_connections():
            connection.close_sockets()

    def drop_traffic(self) -> None:
        for connection in self.list_connections():
            connection.drop_traffic()

    def _receive_request(self, connection: ProxiedConnection) -> bytes | None:
        """Returns empty bytes at EOF, and None for a request that must not be forwarded."""
        return connection.client.recv(1 << 16)

    def _receive_response(self, connection: ProxiedConnection) -> bytes:
        return connection.server.recv(1 << 16)

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve_connection, args=(self._listener.accept()[0],), daemon=True).start()

    def _serve_connection(self, client: socket.socket) -> None:
        with client, suppress(OSError), socket.create_connection(("127.0.0.1", self.target_port)) as server:
            connection = ProxiedConnection(client, server)
            for peer_socket in (client, server):
                peer_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._connections.add(connection)
            if self.refuses_connections:
                connection.close_sockets()
            if self.drops_new_connections:
                connection.drop_traffic()
            response_arguments = (
                connection,
                lambda: self._receive_response(connection),
                client,
                lambda: connection.drops_responses,
            )
            response_thread = threading.Thread(target=_forward_bytes, args=response_arguments, daemon=True)
            response_thread.start()
            _forward_bytes(
                connection, lambda: self._receive_request(connection), server, lambda: connection.drops_requests
            )
            response_thread.join()
            self._connections.remove(connection)


def _forward_bytes(
    connection: ProxiedConnection,
    receive: Callable[[], bytes | None],
    destination: socket.socket,
    is_dropping: Callable[[], bool],
) -> None:
    with suppress(OSError):
        while (data := receive()) != b"":
            if data and not is_dropping():
                destination.sendall(data)
    if not is_dropping():
        connection.close_sockets()


type Interceptor = Callable[[KafkaProxy, ProxiedConnection, bytes], bytes | None]
"""Takes a complete request, and returns the bytes to forward, or None."""


class KafkaProxy(Proxy):
    """Each entry of `interceptors`, which proxies may share, is removed by the next request with its API key."""

    def __init__(self, target_port: int, interceptors: dict[int, Interceptor]) -> None:
        super().__init__(target_port)
        self.interceptors = interceptors
        self.delay_seconds = 0.0
        """The delay before each request is forwarded."""

    def deliver_request(self, request: bytes) -> None:
        """Sends `request` on a new connection, and waits for the first byte of the response."""
        with socket.create_connection(("127.0.0.1", self.target_port), timeout=30) as broker:
            broker.sendall(request)
            broker.recv(1)

    def _receive_request(self, connection: ProxiedConnection) -> bytes | None:
        size = connection.client.recv(4, socket.MSG_WAITALL)
        request = size + connection.client.recv(int.from_bytes(size), socket.MSG_WAITALL) if len(size) == 4 else b""
        interceptor = self.interceptors.pop(int.from_bytes(request[4:6]), None) if len(request) > 6 else None
        time.sleep(self.delay_seconds)
        return interceptor(self, connection, request) if interceptor else request
