"""`model` and `locate`: how far a real model's decoding paths part, and where."""
