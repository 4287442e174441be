"""Speed and memory, side by side with peers. Run with `make bench`."""
