"""Inputs built so that a change in the order of a sum changes the output's bits."""
