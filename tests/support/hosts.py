import os
import sys
import threading

from attntune.errors import CudaError


class Host:
    """Lives in a worker process, and fails in each way that a kernel can make one fail."""

    def pid(self):
        return os.getpid()

    def fault(self):
        raise CudaError("an illegal instruction was encountered")

    def die(self):
        os._exit(7)

    def hang(self):
        threading.Event().wait()

    def announce_and_hang(self):
        print(os.getpid(), file=sys.stderr, flush=True)
        self.hang()
