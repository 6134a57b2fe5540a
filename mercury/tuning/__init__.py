"""Commands that measure decoding on one model: `tune`, `calibrate` and `bench`."""
