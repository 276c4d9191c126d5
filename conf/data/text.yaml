# A text file, or a folder of them, as bytes.
kind: text
