"""`make bench-gpu`: offline, on random weights, and without Rust. docs/gpu.md has the method."""
