# The default: the running Python's own library sources, as bytes. Nothing is downloaded.
kind: stdlib
