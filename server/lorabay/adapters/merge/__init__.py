"""Merges adapters: `loaded` those in a shard, `directories` saved ones, both by `arithmetic`."""
