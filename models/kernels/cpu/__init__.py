"""The experts' CPU kernel, and the thread pool that it runs on."""
