"""The experts as Triton kernels. Triton is optional, so only the modules in here import it."""
