"""`meshmoe doctor`: what each rank examines, and what rank 0 makes of it."""
