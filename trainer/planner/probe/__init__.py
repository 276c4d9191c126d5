"""What `meshmoe plan` and `parallel=auto` need beyond the cost model: machines, and ranks."""
