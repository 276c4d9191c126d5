"""The kernels' chunk and block sizes."""

# oneDNN compiles a 16-bit matmul for each new shape, so row counts are padded until they repeat.
CPU_ROW_MULTIPLE = 32
# A block of experts ends once its largest tensor has this size.
CPU_BLOCK_BYTES = 1 << 19


def loss_chunk(*, on_cpu: bool, lean: bool = False) -> int:
    """Return the tokens in a chunk of the loss: enough that summing chunks' wgrads costs little.

    A `lean` chunk is for a frozen head, or for a loss that holds several copies of the logits.
    """
    if on_cpu:
        return 256 if lean else 512
    return 1024 if lean else 4096
