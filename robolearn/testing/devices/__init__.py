"""The emulated devices, one module each: bytes in, bytes out, and time passing."""
