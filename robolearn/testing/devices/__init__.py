"""The emulated devices, one module each."""
