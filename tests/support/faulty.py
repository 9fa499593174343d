"""`tailrace` with a parcel for each block. It signals itself where a file in its folder says."""

import itertools
import os
import signal
import time
from collections import defaultdict
from pathlib import Path

from tailrace.engine.runner.runner import Runner
from tailrace.engine.transfer import buffers
from tailrace.service.cli.main import main

counts = defaultdict(itertools.count)


def trap(owner, name):
    right = getattr(owner, name)

    def trapped(*given):
        if (order := Path(name)).exists():
            serial, calls, action = order.read_text().split()
            Path("entered").write_text(serial)
            time.sleep({"slow": 0.01, "slower": 0.5}.get(action, 0))
            if action.startswith("SIG") and next(counts[name, serial]) == int(calls):
                os.kill(os.getpid(), getattr(signal, action))
                time.sleep(0.2)  # The signal may reach another thread first.
        return right(*given)

    setattr(owner, name, trapped)


buffers._BUFFER_BYTES["cpu"] = 1
trap(Runner, "launch")
trap(buffers.TransferBuffers, "pack")
trap(buffers.TransferBuffers, "unpack")
main()
