import ctypes

import pinlane

libc = ctypes.CDLL(None)  # mlock stands in for a vendor's driver
libc.valloc.restype = ctypes.c_void_p


class Example(pinlane.AcceleratorHooks):
    def __init__(self):
        self.blocks = {}

    def is_pinned_ptr(self, ptr):
        return any(0 <= ptr - start < size for start, size in self.blocks.copy().items())

    def pinned_allocator(self):
        return self

    def allocate(self, nbytes):
        ptr = libc.valloc(ctypes.c_size_t(nbytes))
        if not ptr or libc.mlock(ctypes.c_void_p(ptr), ctypes.c_size_t(nbytes)):
            libc.free(ctypes.c_void_p(ptr))
            raise MemoryError(f"cannot lock {nbytes} bytes; see `ulimit -l`")
        self.blocks[ptr] = nbytes
        return ptr

    def free(self, ptr, nbytes):
        del self.blocks[ptr]
        libc.munlock(ctypes.c_void_p(ptr), ctypes.c_size_t(nbytes))
        libc.free(ctypes.c_void_p(ptr))
