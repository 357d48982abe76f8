"""`make bench-gpu`: offline, on random weights, without Rust. See docs/performance.md."""
