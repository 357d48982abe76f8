"""An adapter's way from its source to the device.

sources → formats (read) → convert (to patches) → pool (pack and store); `loader` runs them
"""
