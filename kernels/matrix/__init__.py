"""Passes over the matrices of the linear head: scaling rows, and the fp8 backward."""
