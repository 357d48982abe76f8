"""Generated from proto/shard.proto by `make proto`."""
