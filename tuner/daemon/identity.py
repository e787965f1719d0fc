"""How a client knows that it has reached its user's own daemon, before it sends the stored token.

On each new connection, the client sends a challenge, and the daemon answers with a proof. Both are
keyed hashes, under the token, of a random number and the address that was connected to. A program
without the token cannot answer, and one that relays from another address gets no answer to pass
on. A tunnel from the same address on another machine would, so the kernel is also asked who owns
the other end. The token then goes over that same connection, so no other can take it over.
"""

import hmac
import os
import secrets
import socket
import struct
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

CHALLENGE_HEADER, PROOF_HEADER = "gfxtune-challenge", "gfxtune-proof"
_SOCKET_TABLES = {socket.AF_INET: "/proc/net/tcp", socket.AF_INET6: "/proc/net/tcp6"}
_TABLE_READS = 3
"""A row can be missed while other sockets come and go."""
_ESTABLISHED = "01"
Address = tuple[Any, ...]


def _signature(token: str, role: str, nonce: str, daemon: Address) -> str:
    message = f"gfxtune {role} {daemon[0]} {daemon[1]} {nonce}"
    return hmac.new(token.encode(), message.encode(), "sha256").hexdigest()


def _is_same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


def proof_for(challenge: str, token: str, daemon: Address) -> str | None:
    """Only for a client that has the token, or a stranger could try guesses of it at leisure."""
    nonce, _, signature = challenge.partition(" ")
    if not _is_same(signature, _signature(token, "client", nonce, daemon)):
        return None
    return _signature(token, "daemon", nonce, daemon)


def _knows_token(connection: socket.socket, token: str) -> bool:
    daemon, nonce = connection.getpeername(), secrets.token_hex(16)
    http = HTTPConnection(*daemon[:2])
    http.sock = connection
    challenge = f"{nonce} {_signature(token, 'client', nonce, daemon)}"
    http.request("HEAD", "/", headers={CHALLENGE_HEADER: challenge})
    with http.getresponse() as response:
        proof = response.getheader(PROOF_HEADER, "")
    return _is_same(proof, _signature(token, "daemon", nonce, daemon))


def _as_in_table(family: int, address: Address) -> str:
    words = struct.iter_unpack("=I", socket.inet_pton(family, address[0]))
    return "".join(f"{word:08X}" for (word,) in words) + f":{address[1]:04X}"


def _owner_of_other_end(connection: socket.socket) -> int:
    addresses = connection.getpeername(), connection.getsockname()
    wanted = [*(_as_in_table(connection.family, each) for each in addresses), _ESTABLISHED]
    for _ in range(_TABLE_READS):
        for row in Path(_SOCKET_TABLES[connection.family]).read_text().splitlines():
            # Its number, its address, its peer's, its state, three counters, its owner.
            if (columns := row.split())[1:4] == wanted:
                return int(columns[7])
    raise ConnectionError("the other end of the connection is not on this machine, or has gone")


def is_own_daemon(connection: socket.socket, token: str) -> bool:
    """`connection` is new, and can be used on if the answer is yes. Root could read the token."""
    return _knows_token(connection, token) and _owner_of_other_end(connection) in (os.geteuid(), 0)
