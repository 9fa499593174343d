"""The aarch64 side of `emulator.py`: loads one kernel set under qemu, and calls what it is told to.

It uses only the standard library, and little of that, since every import is emulated.
"""

import ctypes
import importlib
import mmap
import operator
import pickle
import sys

# Both processes map one sparse file at this address, so a pointer means the same in each.
ADDRESS, SIZE = 0x2000_0000_0000, 16 << 30
PLAIN = (int, float, bool, str, list, tuple, type(None))


def map_shared(file):
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_size_t
    place = ctypes.c_size_t(ADDRESS), ctypes.c_size_t(SIZE)
    got = call(*place, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, ctypes.c_long(0))
    if got != ADDRESS:
        raise OSError(f"the shared memory can't be mapped at {ADDRESS:#x}")


def serve(module):
    """Answers (operation, arguments, released keys) with (kind, value). The module has key 0."""
    objects, count = {0: module}, 0
    operations = {
        "call": operator.call,
        "getattr": getattr,
        "getitem": operator.getitem,
        "isinstance": isinstance,
        "len": len,
        "setattr": setattr,
    }

    class Reader(pickle.Unpickler):
        persistent_load = objects.__getitem__

    while sys.stdin.buffer.peek(1):
        operation, arguments, released = Reader(sys.stdin.buffer).load()
        for key in released:
            del objects[key]
        try:
            reply = "value", operations[operation](*arguments)
        except Exception as error:
            reply = "error", error
        if reply[0] == "value" and type(reply[1]) not in PLAIN:
            objects[count := count + 1] = reply[1]
            reply = "key", count
        sys.stdout.buffer.write(pickle.dumps(reply))
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    folder, name, file = sys.argv[1:]
    sys.path.insert(0, folder)
    map_shared(int(file))
    serve(importlib.import_module(name))
