"""Takes an adapter from its source to the device.

`loader` runs the stages: `sources` fetches the files, `formats` reads them, `convert` turns them
into patches for the base model, and `pool` packs and stores those. `merge` combines adapters.
"""
