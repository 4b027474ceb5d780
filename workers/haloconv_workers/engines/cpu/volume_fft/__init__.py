"""The FFT of our own for 3-D weights on the CPU."""
