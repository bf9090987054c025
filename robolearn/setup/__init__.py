"""From plugging in to training: `init`, `calibrate` and `doctor`."""
