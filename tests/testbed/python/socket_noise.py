"""Usage: socket_noise.py SECONDS. Sends seeded garbage to the LSF service, and fails if any is accepted."""

import contextlib
import random
import socket
import sys
import time

PIECES = [b"0", b"7", b"9" * 20, b"[", b"]", b"-", b"+", b" ", b"\n", b"\r", b"\0", b"\xff", b"%s", b"x" * 5000]

generator = random.Random(1)
end = time.monotonic() + float(sys.argv[1])
calls = 0
while time.monotonic() < end:
    pieces = generator.choices([*PIECES, generator.randbytes(3).replace(b"1", b"")], k=generator.randrange(8))
    with socket.socket(socket.AF_UNIX) as service, contextlib.suppress(ConnectionError):
        service.connect("/run/gpufence/lsf.sock")
        service.sendall(b"".join(pieces) + b"\n" * generator.randrange(2))
        if generator.randrange(4):
            service.shutdown(socket.SHUT_WR)
            answer = service.recv(2000)
            assert answer not in (b"", b"go\n"), (pieces, answer)
    calls += 1
print(calls, "calls; all were refused")
