"""What every other layer may use: errors, files, bits, random draws, drafts, flags and CUDA."""
