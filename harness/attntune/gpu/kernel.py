"""Loaded kernels, and the one parameter struct that each of them takes."""

import copy
import ctypes
import functools
from typing import Any, Generic, TypeVar

from attntune.gpu.driver import api, checked
from attntune.gpu.stream import outside_capture

Struct = TypeVar("Struct", bound=ctypes.Structure)

_ALIGNMENT = 64  # of a tensor map


class Arguments(Generic[Struct]):
    """A zeroed struct at an aligned address. The driver copies it at each launch."""

    def __init__(self, layout: type[Struct]) -> None:
        memory = ctypes.create_string_buffer(ctypes.sizeof(layout) + _ALIGNMENT)
        self.fields = layout.from_buffer(memory, -ctypes.addressof(memory) % _ALIGNMENT)
        self.address = ctypes.addressof(self.fields)
        self._pointers = (ctypes.c_void_p * 1)(self.address)
        self.pointers_address = ctypes.addressof(self._pointers)

    @staticmethod
    def of(fields: Struct) -> "Arguments[Struct]":
        arguments = Arguments(type(fields))
        ctypes.memmove(arguments.address, ctypes.addressof(fields), ctypes.sizeof(fields))
        return arguments


def _launch_dependent(function: Any, *arguments: int) -> Any:
    """cuLaunchKernel, for a kernel that may start before the stream's previous one has ended."""
    return api().cuLaunchKernelEx(_dependent_config(*arguments[:8]), function, *arguments[8:])


@functools.lru_cache(maxsize=256)
def _dependent_config(*arguments: int) -> Any:
    """Filling the driver's structs takes microseconds, and a launch only reads them."""
    cuda = api()
    overlap = cuda.CUlaunchAttribute()
    overlap.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlap.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = arguments[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = arguments[3:6]
    config.sharedMemBytes, config.hStream = arguments[6:]
    config.attrs, config.numAttrs = [overlap], 1
    return config


class Kernel:
    """A cubin's entry point in the current context. It stays loaded, as graphs may refer to it."""

    def __init__(
        self, cubin: bytes, entry: str, threads: int, smem_bytes: int = 0, dependent: bool = False
    ) -> None:
        cuda = api()
        self._module = checked(cuda.cuModuleLoadData(cubin))
        self._function = checked(cuda.cuModuleGetFunction(self._module, entry.encode()))
        self._threads = threads
        self._smem_bytes = smem_bytes
        self._launch = _launch_dependent if dependent else cuda.cuLaunchKernel
        self._siblings: dict[str, Kernel] = {}
        self._allow_smem()

    def _allow_smem(self) -> None:
        limit = api().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(api().cuFuncSetAttribute(self._function, limit, self._smem_bytes))

    def sibling(self, entry: str, threads: int, smem_bytes: int) -> "Kernel":
        """Another entry point of the same cubin."""
        if known := self._siblings.get(entry):
            return known
        cuda, other = api(), copy.copy(self)
        other._threads, other._smem_bytes, other._launch = threads, smem_bytes, cuda.cuLaunchKernel
        with outside_capture():  # the driver loads each entry point at its first use
            other._function = checked(cuda.cuModuleGetFunction(self._module, entry.encode()))
            other._allow_smem()
        self._siblings[entry] = other
        return other

    def launch(self, blocks: int, arguments: Arguments[Struct], stream: int) -> None:
        threads, smem_bytes, pointers = self._threads, self._smem_bytes, arguments.pointers_address
        result = self._launch(
            self._function, blocks, 1, 1, threads, 1, 1, smem_bytes, stream, pointers, 0
        )
        if result[0]:
            checked(result)

    def launch_grid(
        self, grid: tuple[int, ...], block: tuple[int, ...], pointers: int, stream: int
    ) -> None:
        """For a kernel with its own parameters. `pointers` is the address of an array of theirs."""
        checked(self._launch(self._function, *grid, *block, self._smem_bytes, stream, pointers, 0))

    def unload(self) -> None:
        checked(api().cuModuleUnload(self._module))
