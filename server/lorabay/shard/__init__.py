"""The process that holds the tensors: service → engine → model → ops."""
