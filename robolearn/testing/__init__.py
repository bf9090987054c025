"""Device emulators, a simulated scene, and conformance checks for robots and clients."""
