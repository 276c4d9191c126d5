"""Counts the bytes allocated on a pretended GPU. A storage counts at its initial size."""


class Allocator:
    def __init__(self):
        self.held = self.peak = 0

    def note(self, storage):
        if not hasattr(storage, "block"):
            storage.block = _Block(self, storage.nbytes())

    def reset_peak(self):
        self.peak = self.held


class _Block:
    def __init__(self, owner, size):
        self.owner, self.size = owner, size
        owner.held += size
        owner.peak = max(owner.peak, owner.held)

    def __del__(self):
        self.owner.held -= self.size


allocator = Allocator()
