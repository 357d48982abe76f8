"""The process that holds the tensors. A step goes from `service` to `shard` to `model_runner`."""
