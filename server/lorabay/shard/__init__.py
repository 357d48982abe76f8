"""The process that holds the tensors: service → model_runner → model → ops."""
