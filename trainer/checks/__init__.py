"""Checks kernels against fp32 reference implementations, for `auto` and `meshmoe doctor`.

Start with `case`, which describes one operation at one shape, and `check`, which runs a kernel on
it and compares the result within the `bounds`. `worker` isolates each check in a subprocess.
`selection` uses these to resolve the kernel keys that are `auto`, among the `candidates` and at the
run's `workloads`. `requirements` holds the preflight checks that run no kernel.
"""
