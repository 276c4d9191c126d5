"""The kernels' chunk and block sizes."""

# oneDNN compiles a 16-bit matmul for each new shape, so row counts are padded until they repeat.
CPU_ROW_MULTIPLE = 32
# A block of experts ends once its largest tensor has this size.
CPU_BLOCK_BYTES = 1 << 19


def loss_chunk(*, on_cpu: bool) -> int:
    """Return the tokens in a chunk of the loss: enough that summing chunks' wgrads costs little."""
    return 512 if on_cpu else 4096
