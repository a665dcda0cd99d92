"""What the plain scripts of the tests share."""

import os
import socket
import time


def warm_up(guard, steps=20):
    """Quick steps, and then one more, in which the caller goes on."""
    for _ in range(steps):
        time.sleep(0.01)
        guard.step()


def held():
    return not os.path.exists("released")


def batches():
    while held():
        yield 0


def silent_server():
    return socket.create_server(("127.0.0.1", 0))
