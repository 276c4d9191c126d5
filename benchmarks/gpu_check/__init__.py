"""`make gpu-check`: what one GPU can prove in 8 minutes, with nothing installed."""
