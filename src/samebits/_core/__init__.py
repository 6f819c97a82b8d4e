"""What every other layer may use: errors, files, bits, random draws, trees, flags and CUDA."""
