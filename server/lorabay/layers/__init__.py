"""The layers that native models are made of, and the modules that adapters can target."""
