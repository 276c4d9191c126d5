# The default: the source of Python's standard library, as bytes. Nothing is downloaded.
kind: stdlib
