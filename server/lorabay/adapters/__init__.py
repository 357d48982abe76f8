"""An adapter's way from its source to the device.

sources → saved (config, tensors) → patches → packed → store (host, disk, arena)
"""
